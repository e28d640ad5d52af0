// A causal convolution over frames that have their channels last.
#pragma once

#include "core/op.h"
#include "device/video/frames.h"

namespace thor_trt::video_conv {

// The weights come in groups of this many channels, both in and out.
constexpr int kGroup = 32, kGroupBytes = 2 * kGroup;

enum class Resample { kNone, kDoubleSize, kHalfSize, kDoubleRate, kHalfRate };

// Doubling makes several outputs at each place of the input. Each such phase has its own weights.
struct Kernel {
  explicit Kernel(const Attributes& attributes);

  Resample resample;
  int time_taps, taps;  // `taps` is along each side, and for one phase.
  int phases, time_stride;
};

struct Conv {
  video::Frames x;
  video::Output out;
  Kernel kernel;
  const uint8_t* weight;  // [phases, time_taps, taps, taps, depth_groups, columns] rows of a group.
  const float* bias;      // [phases, channels]
  int depth_groups, columns;
  int frames, height, width;  // The places at which each phase is computed.
};

inline int64_t weight_bytes(const Conv& conv) {
  const Kernel& kernel = conv.kernel;
  const int64_t taps = kernel.phases * kernel.time_taps * kernel.taps * kernel.taps;
  return taps * conv.depth_groups * conv.columns * kGroupBytes;
}

// A tuned kernel's tile has up to this many channels. It can take the norm only of a whole pixel.
constexpr int kWidestTile = 192;

// The channels of a tile: all, or else the most that leave no tile partly empty.
inline int tile_columns(const Conv& conv) {
  if (conv.columns <= kWidestTile) return conv.columns;
  return conv.columns % 192 == 0 ? 192 : conv.columns % 160 == 0 ? 160 : 128;
}

void convolve_portable(const Conv& conv, const Gpu& gpu, Stream stream);  // It takes no norm.
void convolve_sm90(const Conv& conv, const Gpu& gpu, Stream stream);
void convolve_sm110(const Conv& conv, const Gpu& gpu, Stream stream);

Shape sums_shape(const Call& call);
std::vector<Tactic> tactics();

}  // namespace thor_trt::video_conv
