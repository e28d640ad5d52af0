// Chooses among a node's tactics by timing them, as TensorRT's builder does for an engine.
#pragma once

#include "core/node.h"

namespace thor_trt {

// The fastest of the offered tactics that share the first one's arithmetic and fit the workspace.
// They are timed on these tensors, whose outputs they overwrite, once per process for each GPU
// model, node and set of shapes; the first input's row count is rounded up to a power of two.
// While `stream` is being captured nothing is timed, and an unknown case gets the first tactic.
const Tactic& fastest_tactic(const Node& node, const std::vector<Tensor>& inputs,
                             const std::vector<Tensor>& outputs, void* workspace,
                             int64_t workspace_bytes, Stream stream);

}  // namespace thor_trt
