#include "core/node.h"

#include <algorithm>

#include "core/error.h"
#include "core/text.h"
#include "core/workspace.h"

namespace thor_trt {
namespace {

// Far above any GPU's memory, and low enough that no size computed from shapes overflows.
constexpr double kMaxElements = 0x1p40;

class SizeAlgebra final : public ShapeAlgebra {
 public:
  Dim constant(int64_t value) override { return {value}; }
  Dim product(Dim a, Dim b) override { return {a.handle * b.handle}; }
  Dim ceil_div(Dim a, Dim b) override { return {thor_trt::ceil_div(a.handle, b.handle)}; }
};

template <class Body>
auto naming(const Op& op, Body body) {
  try {
    return body();
  } catch (const Error& error) {
    throw Error(concat(op.name, ": ", error.what()));
  }
}

void require_count(const std::vector<Port>& ports, size_t count, const char* kind) {
  if (count == ports.size()) return;
  throw Error(concat("got ", count, " ", kind, "; these attributes call for ",
                     join(ports, [](const Port& port) { return port.name; })));
}

void check_ports(const std::vector<Port>& ports, const std::vector<Tensor>& tensors,
                 const char* kind) {
  require_count(ports, tensors.size(), kind);
  for (size_t i = 0; i < ports.size(); ++i) {
    const Shape& shape = tensors[i].shape;
    require(tensors[i].dtype == ports[i].dtype, ports[i].name, " is ", dtype_name(tensors[i].dtype),
            "; it must be ", dtype_name(ports[i].dtype));
    require(shape.rank >= 1 && shape.rank <= kMaxRank, ports[i].name, " must have 1 to ", kMaxRank,
            " axes");
    double elements = 1;
    for (int axis = 0; axis < shape.rank; ++axis) {
      require(shape[axis] >= 0, ports[i].name, " is ", shape, "; no size may be negative");
      elements *= std::max<int64_t>(shape[axis], 1);
    }
    require(elements <= kMaxElements, ports[i].name, " is ", shape, ", which is too large");
    require(ports[i].strided || tensors[i].is_contiguous(), ports[i].name, " must be contiguous");
  }
}

void check_pointers(const std::vector<Port>& ports, const std::vector<Tensor>& tensors) {
  for (size_t i = 0; i < ports.size(); ++i) {
    // Kernels read a few scalars one by one, and everything else in vectors.
    const Tensor& tensor = tensors[i];
    const bool scalars = ports[i].strided || (tensor.shape.rank == 1 && tensor.shape[0] < 8);
    const int64_t alignment = scalars ? dtype_bytes(tensor.dtype) : kTensorAlignment;
    require(tensor.data, ports[i].name, " is a null pointer");
    require(reinterpret_cast<uintptr_t>(tensor.data) % alignment == 0, ports[i].name,
            " must be aligned to ", alignment, " bytes");
  }
}

int64_t reserved_bytes(const Tactic& tactic, const Call& call) {
  Workspace counter;
  tactic.reserve(call, counter);
  return counter.bytes_needed();
}

}  // namespace

Node::Node(const Op& op, Attributes attributes)
    : op_(&op),
      attributes_(std::move(attributes)),
      signature_(naming(op, [&] { return op.signature(attributes_); })) {}

std::vector<SymbolicShape> Node::output_shapes(const std::vector<SymbolicShape>& inputs,
                                               ShapeAlgebra& algebra) const {
  return naming(*op_, [&] {
    require_count(signature_.inputs, inputs.size(), "inputs");
    for (size_t i = 0; i < inputs.size(); ++i) {
      require(!inputs[i].empty(), signature_.inputs[i].name, " must have at least one axis");
    }
    return op_->output_shapes(attributes_, inputs, algebra);
  });
}

std::vector<Tensor> Node::describe_outputs(const std::vector<Tensor>& inputs) const {
  naming(*op_, [&] {
    check_ports(signature_.inputs, inputs, "inputs");
    op_->check({attributes_, signature_, inputs, {}});
  });
  std::vector<SymbolicShape> shapes(inputs.size());
  for (size_t i = 0; i < inputs.size(); ++i) {
    const Shape& shape = inputs[i].shape;
    for (int axis = 0; axis < shape.rank; ++axis) shapes[i].push_back({shape[axis]});
  }
  SizeAlgebra algebra;
  std::vector<Tensor> outputs;
  for (const SymbolicShape& shape : output_shapes(shapes, algebra)) {
    Tensor output;
    output.dtype = signature_.outputs[outputs.size()].dtype;
    for (Dim size : shape) output.shape.dims.at(output.shape.rank++) = size.handle;
    outputs.push_back(output);
  }
  return outputs;
}

const Tactic& Node::tactic(int32_t number) const {
  for (const Tactic& tactic : op_->tactics) {
    if (tactic.number == number) return tactic;
  }
  throw Error(concat(op_->name, ": this library has no tactic ", number, "; rebuild the engine"));
}

int64_t Node::workspace_bytes(const Tactic& tactic, const std::vector<Tensor>& inputs) const {
  return reserved_bytes(tactic, {attributes_, signature_, inputs, describe_outputs(inputs)});
}

void Node::prepare(const Tactic& tactic, std::vector<Tensor> inputs) const {
  if (!tactic.prepare) return;
  std::vector<Tensor> outputs = describe_outputs(inputs);
  if (outputs[0].shape.volume() == 0 || tactic.refusal(current_gpu()))
    return;  // `launch` says why.
  void* const placeholder = reinterpret_cast<void*>(Workspace::kAlignment);
  for (Tensor& tensor : inputs) tensor.data = placeholder;
  for (Tensor& tensor : outputs) tensor.data = placeholder;
  Workspace memory(placeholder);
  naming(*op_, [&] { tactic.prepare({attributes_, signature_, inputs, outputs}, memory); });
}

void Node::launch(const Tactic& tactic, const std::vector<Tensor>& inputs,
                  const std::vector<Tensor>& outputs, void* workspace, int64_t workspace_bytes,
                  Stream stream) const {
  const std::vector<Tensor> expected = describe_outputs(inputs);
  naming(*op_, [&] {
    check_ports(signature_.outputs, outputs, "outputs");
    const Call call{attributes_, signature_, inputs, outputs};
    for (size_t i = 0; i < outputs.size(); ++i) {
      call.require_shape(signature_.outputs[i].name, expected[i].shape);
    }
    if (outputs[0].shape.volume() == 0) return;
    check_pointers(signature_.inputs, inputs);
    check_pointers(signature_.outputs, outputs);

    const Gpu gpu = current_gpu();
    require_code(gpu);
    if (const char* reason = tactic.refusal(gpu)) {
      throw Error(concat("tactic ", tactic.name, " cannot run on this GPU: ", reason));
    }
    const int64_t needed = reserved_bytes(tactic, call), given = workspace ? workspace_bytes : 0;
    require(needed <= given, "these shapes need a workspace of ", needed, " bytes, but it has ",
            given);
    Workspace memory(workspace);
    tactic.launch(call, gpu, memory, stream);
  });
}

}  // namespace thor_trt
