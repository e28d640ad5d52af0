/* The C interface of libthor_trt_kernels.so. docs/reference/plugins.md lists the ops.
 *
 * A function that returns int gives 0 on success; otherwise thor_trt_last_error() says why.
 * A node is immutable, so threads may share it. */
#ifndef THOR_TRT_H_
#define THOR_TRT_H_

#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#define THOR_TRT_ABI_VERSION 1
#define THOR_TRT_MAX_RANK 8

enum { THOR_TRT_BFLOAT16 = 0, THOR_TRT_FLOAT32 = 1, THOR_TRT_INT8 = 2, THOR_TRT_INT32 = 3 };

typedef struct thor_trt_tensor {
  void* data; /* Device memory. Only thor_trt_node_launch reads it. */
  int32_t dtype;
  int32_t rank;
  int64_t dims[THOR_TRT_MAX_RANK];
  int64_t
      strides[THOR_TRT_MAX_RANK]; /* In elements. Row-major, but for a node's "strided" inputs. */
} thor_trt_tensor;

typedef struct thor_trt_node thor_trt_node;

int thor_trt_abi_version(void);

/* The calling thread's last failure. */
const char* thor_trt_last_error(void);

/* `attributes` is "name=value;name=value". Those left out keep their defaults. */
int thor_trt_node_create(const char* op, const char* attributes, thor_trt_node** node);
void thor_trt_node_destroy(thor_trt_node* node);

/* JSON with the node's attributes, inputs, outputs and tactics. It lives as long as the node. */
const char* thor_trt_node_describe(const thor_trt_node* node);

/* The number of the best tactic for the current GPU. It fails while one of the tactics still awaits
 * its check on this GPU, which `thor-trt selftest` runs. */
int thor_trt_node_tactic(const thor_trt_node* node, int32_t* tactic);

/* Checks the inputs, and fills in all but the data pointer of each output. */
int thor_trt_node_outputs(const thor_trt_node* node, const thor_trt_tensor* inputs,
                          int32_t input_count, thor_trt_tensor* outputs, int32_t output_count);

/* With tactic 0, enough for every tactic that is offered on the current GPU. */
int thor_trt_node_workspace(const thor_trt_node* node, int32_t tactic,
                            const thor_trt_tensor* inputs, int32_t input_count, int64_t* bytes);

/* The number of the fastest tactic for such tensors, among those in the best one's arithmetic that
 * fit the workspace. The first call for each case may time them, which overwrites the outputs and
 * waits for `stream`; that never happens while `stream` is being captured. */
int thor_trt_node_tune(const thor_trt_node* node, const thor_trt_tensor* inputs,
                       int32_t input_count, const thor_trt_tensor* outputs, int32_t output_count,
                       void* workspace, int64_t workspace_bytes, void* stream, int32_t* tactic);

/* Enqueues on `stream`, a cudaStream_t. It neither allocates device memory nor synchronises. */
int thor_trt_node_launch(const thor_trt_node* node, int32_t tactic, const thor_trt_tensor* inputs,
                         int32_t input_count, const thor_trt_tensor* outputs, int32_t output_count,
                         void* workspace, int64_t workspace_bytes, void* stream);

#ifdef __cplusplus
}
#endif

#endif /* THOR_TRT_H_ */
