// A video's frames in memory, and the last steps that the VAE's ops share.
#pragma once

#include <cstdint>

#include "core/gpu.h"

namespace thor_trt::video {

constexpr int kVector = 8;  // Channels in 16 bytes.

// BF16 [slots, height, width, channels]. With a `position` it is a ring, in which the call's frame
// f has slot (position + f) mod slots. Without one, frame f has slot f.
struct Frames {
  uint16_t* data = nullptr;
  int slots = 0, height = 0, width = 0, channels = 0;
  const int32_t* position = nullptr;

  int64_t bytes() const { return int64_t{2} * slots * height * width * channels; }
};

enum class Activation { kNone, kRelu, kNorm, kNormSilu };

// sums = x + residual, and y = activation(sums). Only `y` must be there.
struct Output {
  Frames residual, sums, y;
  int frames = 0;
  Activation activation = Activation::kNone;
  const float* gain = nullptr;  // Only for a norm.
};

// How Wan2.2's shortcuts bring a residual to the output's size.
enum class Shortcut { kSame, kRepeat, kAverage };

struct Activate {
  Frames x;  // It may be `out.y`.
  Output out;
  Shortcut shortcut = Shortcut::kSame;
  int time_factor = 1;
};

void activate(const Activate& args, const Gpu& gpu, Stream stream);

}  // namespace thor_trt::video
