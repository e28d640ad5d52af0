// Rounds heads of Q and K to INT8. Eight neighbouring lanes hold a head, 16 channels each, and a
// whole warp makes each call.
#pragma once

#include "device/attention/attention_tiles.cuh"
#include "device/base/launch.cuh"

namespace thor_trt {

constexpr int kLaneChannels = 16, kLanesPerHead = kHeadWidth / kLaneChannels;
using LaneChannels = Floats<kLaneChannels>;

// Multiplies a head by a Hadamard matrix, so that no outlier channel sets the scale alone. Q and K
// get the same one, which leaves their product 128 times what it was. Lanes trade only half of
// their values for each round, so the matrix is not in Sylvester's order.
__device__ inline void mix_channels(LaneChannels& x) {
  constexpr int kHalf = kLaneChannels / 2;
  const auto mix = [&](int distance) {
#pragma unroll
    for (int c = 0; c < kLaneChannels; ++c) {
      if (c & distance) continue;
      const float a = x[c], b = x[c + distance];
      x[c] = a + b, x[c + distance] = a - b;
    }
  };
#pragma unroll
  for (int round = 0; round < 4; ++round) mix(1 << round);
#pragma unroll
  for (int round = 0; round < 3; ++round) {
#pragma unroll
    for (int c = kHalf; c < kLaneChannels; ++c) x[c] = __shfl_xor_sync(kAllLanes, x[c], 1 << round);
    mix(kHalf);
  }
}

__device__ inline float largest_in_head(float own) {
#pragma unroll
  for (int step = 1; step < kLanesPerHead; step *= 2)
    own = max_or_nan(own, __shfl_xor_sync(kAllLanes, own, step));
  return own;
}

// For mixed channels whose magnitudes are at most `bound`. A NaN shows in the scale.
class Int8Rounding {
 public:
  __device__ explicit Int8Rounding(float bound)
      : bound_(max_or_nan(bound, kSmallestHeadBound)), factor_(kLargest * reciprocal(bound_)) {}

  // It also takes out the Hadamard matrix's gain.
  __device__ float scale() const { return bound_ * (1 / (kLargest * kRootWidth)); }

  __device__ Words<kLaneChannels / 4> pack(const LaneChannels& x) const {
    constexpr float kRounder = 0x1.8p23f;  // Adding it leaves the code in the low byte.
    const auto code = [&](int c) { return __float_as_uint(fmaf(x[c], factor_, kRounder)); };
    const auto pair = [&](int c) { return __byte_perm(code(c), code(c + 1), 0x40); };
    Words<kLaneChannels / 4> words;
#pragma unroll
    for (int c = 0; c < kLaneChannels; c += 4)
      words[c / 4] = __byte_perm(pair(c), pair(c + 2), 0x5410);
    return words;
  }

 private:
  static constexpr float kLargest = 127, kRootWidth = 11.3137084990f;

  float bound_, factor_;
};

}  // namespace thor_trt
