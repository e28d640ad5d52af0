// RMS norm across heads, 3D RoPE, and attention over each query block's best key blocks.
#pragma once

#include "core/op.h"

namespace thor_trt::sparse_attention {

std::vector<Tactic> tactics();

}  // namespace thor_trt::sparse_attention
