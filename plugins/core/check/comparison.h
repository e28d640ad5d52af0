// Whether one tactic's outputs match another's.
#pragma once

#include "core/check/sample.h"

namespace thor_trt {

// Throws Error, saying where, unless `actual` from `tactic` matches `expected` from `portable`.
// Returns the first output's error relative to its size.
//
// Rounding differences are noise, which is limited for each row and column. A wrong scale can hide
// in that noise, but does not average out, so the gain is limited as well: overall, and for each
// patch of 64x64.
double require_match(const Node& node, const Tactic& tactic, const std::vector<HostTensor>& inputs,
                     const std::vector<HostTensor>& actual,
                     const std::vector<HostTensor>& expected);

}  // namespace thor_trt
