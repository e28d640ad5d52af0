// Runs a tactic on an op's samples.
#pragma once

#include "core/check/sample.h"
#include "core/check/verdicts.h"

namespace thor_trt {

// Compares `tactic` with `portable` on every case of the op, and on the node's own attributes.
// No step is awaited for longer than THOR_TRT_CHECK_SECONDS (30); a stuck one's thread is left
// behind. Throws Error for a failure that is not the tactic's, such as a lack of memory.
Verdict judge(const Node& node, const Tactic& tactic);

// Whether the GPU finishes its work in that time, and without a fault.
bool device_answers();

// The outputs for these inputs. Throws Error if the tactic writes where it must not.
std::vector<HostTensor> run_once(const Node& node, const Tactic& tactic,
                                 const std::vector<HostTensor>& inputs);

// The best of a few launches on the sample for timing.
float milliseconds_of(const Node& node, const Tactic& tactic);

}  // namespace thor_trt
