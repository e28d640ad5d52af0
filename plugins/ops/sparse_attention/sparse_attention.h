// RMS norm across heads, 3D RoPE, and attention over each query block's best key blocks.
#pragma once

#include "core/op.h"

namespace thor_trt::sparse_attention {

inline bool is_cross(const Attributes& attributes) { return attributes.choice("mode") == "cross"; }

// The tensor that holds K and V.
inline const char* key_source(const Attributes& attributes) {
  return is_cross(attributes) ? "context" : "x";
}

std::vector<Tactic> tactics();

}  // namespace thor_trt::sparse_attention
