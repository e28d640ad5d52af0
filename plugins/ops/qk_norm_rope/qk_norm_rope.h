// y = x, with Q's and K's columns after the RMS norm across heads and 3D RoPE.
#pragma once

#include "core/op.h"
#include "device/attention/attention.h"

namespace thor_trt::qk_norm_rope {

struct Args {
  HeadLayout layout;
  HeadRows x;                    // From column 0.
  int32_t offsets[2] = {};       // Q's and K's first columns,
  const uint8_t* gains[2] = {};  // and their BF16 gains.
  float epsilon = 0;
  const float* rope = nullptr;
  uint8_t* y = nullptr;
};

void launch_portable(const Args& args, Stream stream);
std::vector<Tactic> tactics();

}  // namespace thor_trt::qk_norm_rope
