/* Asks the kernel library, through its C ABI, what a node takes, gives and needs.
 *
 *   cc samples/describe_node.c -Iplugins/include -LLIBRARY_DIR -lthor_trt_kernels
 *
 * With CMake, link thor_trt::kernels; see docs/guide/install.md. Choosing a tactic needs a GPU.
 */
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

#include "thor_trt.h"

static void check(int status) {
  if (status == 0) return;
  fprintf(stderr, "%s\n", thor_trt_last_error());
  exit(1);
}

int main(void) {
  thor_trt_node* node;
  check(thor_trt_node_create("FusedLinear", "weight_format=fp8;has_bias=0", &node));
  puts(thor_trt_node_describe(node));

  /* To launch, set each `data` to device memory and call thor_trt_node_launch. */
  const thor_trt_tensor inputs[] = {
      {NULL, THOR_TRT_BFLOAT16, 2, {32760, 5120}, {5120, 1}},
      {NULL, THOR_TRT_INT8, 2, {13824, 5120}, {5120, 1}},
      {NULL, THOR_TRT_FLOAT32, 1, {1}, {1}},
  };
  thor_trt_tensor y;
  int32_t tactic;
  int64_t bytes;
  check(thor_trt_node_outputs(node, inputs, 3, &y, 1));
  check(thor_trt_node_tactic(node, &tactic));
  check(thor_trt_node_workspace(node, tactic, inputs, 3, &bytes));
  printf("y is [%" PRId64 ", %" PRId64 "]; tactic %d needs %" PRId64 " bytes\n", y.dims[0],
         y.dims[1], tactic, bytes);
  thor_trt_node_destroy(node);
  return 0;
}
