// An op with its attributes: all that the C ABI and the TensorRT adapter need.
// A Node is copyable and immutable, and every method throws Error with the op's name in front.
#pragma once

#include "core/op.h"

namespace thor_trt {

class Node {
 public:
  Node(const Op& op, Attributes attributes);

  const Op& op() const { return *op_; }
  const Attributes& attributes() const { return attributes_; }
  const Signature& signature() const { return signature_; }

  std::vector<SymbolicShape> output_shapes(const std::vector<SymbolicShape>& inputs,
                                           ShapeAlgebra& algebra) const;

  // Checks the inputs' types and shapes, and describes the outputs. Reads no data pointer.
  std::vector<Tensor> describe_outputs(const std::vector<Tensor>& inputs) const;

  const Tactic& tactic(int32_t number) const;

  // Enough for these inputs and all smaller ones, at any alignment of the workspace.
  int64_t workspace_bytes(const Tactic& tactic, const std::vector<Tensor>& inputs) const;

  // Lets the tactic get ready for these shapes, if it has such work. Reads no data pointer.
  void prepare(const Tactic& tactic, std::vector<Tensor> inputs) const;

  // Checks everything, the workspace's size included, then enqueues on the current GPU.
  // With an empty output it launches nothing and accepts null pointers.
  void launch(const Tactic& tactic, const std::vector<Tensor>& inputs,
              const std::vector<Tensor>& outputs, void* workspace, int64_t workspace_bytes,
              Stream stream) const;

 private:
  const Op* op_;
  Attributes attributes_;
  Signature signature_;
};

}  // namespace thor_trt
