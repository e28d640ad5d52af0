#include "targets.h"

#include <algorithm>
#include <charconv>
#include <memory>

#include "core/check/verdicts.h"
#include "core/error.h"
#include "core/handle.h"
#include "core/text.h"
#include "include/thor_trt.h"

namespace fuzz {
namespace {

using namespace thor_trt;
using NodePointer = std::unique_ptr<thor_trt_node, void (*)(thor_trt_node*)>;

NodePointer create(const std::string& op, const std::string& attributes) {
  thor_trt_node* node = nullptr;
  const int status = thor_trt_node_create(op.c_str(), attributes.c_str(), &node);
  expect((status == 0) == (node != nullptr), "a node comes with success alone");
  return {node, thor_trt_node_destroy};
}

thor_trt_tensor read_tensor(std::string_view line, DType dtype) {
  thor_trt_tensor tensor{nullptr, static_cast<int32_t>(dtype), 0, {}, {}};
  for (std::string_view word : split(line, ' ')) {
    if (tensor.rank == THOR_TRT_MAX_RANK) break;
    std::from_chars(word.data(), word.data() + word.size(), tensor.dims[tensor.rank++]);
  }
  uint64_t stride = 1;
  for (int axis = tensor.rank - 1; axis >= 0; stride *= tensor.dims[axis--]) {
    tensor.strides[axis] = static_cast<int64_t>(stride);
  }
  return tensor;
}

// TensorRT asks for shapes before any size is known, so only their ranks can have been checked.
void ask_for_symbolic_shapes(const Node& node, const std::vector<thor_trt_tensor>& inputs) {
  struct : ShapeAlgebra {
    Dim constant(int64_t) override { return {}; }
    Dim product(Dim, Dim) override { return {}; }
    Dim ceil_div(Dim, Dim) override { return {}; }
  } unknown;
  std::vector<SymbolicShape> shapes;
  for (const thor_trt_tensor& input : inputs) shapes.emplace_back(input.rank);
  try {
    expect(node.output_shapes(shapes, unknown).size() == node.signature().outputs.size(),
           "each output has a shape");
  } catch (const Error&) {
  }
}

// Lines: the op, its attributes, and each input's sizes.
bool accepts_node(std::string_view text) {
  const std::string op(take(text, '\n'));
  const NodePointer handle = create(op, std::string(take(text, '\n')));
  if (!handle) return false;
  const Node& node = handle->node;
  const NodePointer again = create(op, node.attributes().to_text());
  expect(again && again->description == handle->description, "attributes survive as text");

  std::vector<thor_trt_tensor> inputs, outputs(node.signature().outputs.size());
  for (const Port& port : node.signature().inputs) {
    inputs.push_back(read_tensor(take(text, '\n'), port.dtype));
  }
  ask_for_symbolic_shapes(node, inputs);
  const int32_t count = inputs.size();
  if (thor_trt_node_outputs(handle.get(), inputs.data(), count, outputs.data(), outputs.size())) {
    return false;
  }
  for (const thor_trt_tensor& output : outputs) {
    expect(*std::min_element(output.dims, output.dims + output.rank) >= 0, "no size is negative");
  }
  for (const Tactic& tactic : node.op().tactics) {
    int64_t bytes = -1;
    thor_trt_node_workspace(handle.get(), tactic.number, inputs.data(), count, &bytes);
    expect(bytes >= 0, "every tactic has a workspace for what the contract accepts");
  }
  return true;
}

bool accepts_verdict(std::string_view text) {
  const std::string heading = "heading\n";
  const std::optional<Verdict> verdict = parse_verdict(text, heading);
  if (!verdict) return false;
  expect(text == concat(heading, verdict->passed ? "passed: " : "failed: ", verdict->detail, '\n'),
         "a verdict is all that its file holds");
  expect(verdict->detail.find_first_of("\n\x1b") == std::string::npos, "its detail is plain");
  return true;
}

}  // namespace

bool accepts(std::string_view input) {
  const char target = input.empty() ? 0 : input[0];
  input.remove_prefix(!input.empty());
#ifdef HAS_TENSORRT
  if (target == 'b' || target == 'r') return accepts_fields(input, target == 'r');
#endif
  return target == 'n' ? accepts_node(input) : target == 'v' && accepts_verdict(input);
}

}  // namespace fuzz

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  fuzz::accepts({reinterpret_cast<const char*>(data), size});
  return 0;
}
