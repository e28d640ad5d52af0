// RMS norm of each Q and K head, partial RoPE, causal attention over a cache, and a sigmoid gate.
#pragma once

#include "core/op.h"

namespace thor_trt::gated_attention {

std::vector<Tactic> tactics();

}  // namespace thor_trt::gated_attention
