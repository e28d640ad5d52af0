// Causal convolution, L2 norm, the gated delta rule and the gated RMS norm.
#pragma once

#include "core/op.h"

namespace thor_trt::gated_delta_net {

std::vector<Tactic> tactics();

}  // namespace thor_trt::gated_delta_net
