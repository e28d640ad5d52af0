// Reads BF16 heads from wherever the caller has them.
#pragma once

#include "device/attention/attention.h"
#include "device/base/numbers.cuh"

namespace thor_trt {

using EightChannels = Words<4>;

// `kVectors` needs `rows.has_vectors()`. Without it, any strides and alignment will do.
template <bool kVectors = true>
struct Bf16Heads {
  HeadRows rows;

  // Zeros for a token that is out of range.
  __device__ EightChannels operator()(int batch, int head, int token, int channel) const {
    if (static_cast<uint32_t>(token) >= rows.tokens) return {};
    const uint8_t* row =
        rows.data + batch * rows.batch_bytes + head * rows.head_bytes + token * rows.row_bytes;
    if constexpr (kVectors) {
      return load<EightChannels>(row + 2 * channel);
    } else {
      Vector<uint16_t, 8> values;
#pragma unroll
      for (int i = 0; i < 8; ++i)
        values[i] = load<uint16_t>(row + (channel + i) * rows.channel_bytes);
      return bit_cast<EightChannels>(values);
    }
  }
};

// Of each of the two BF16 values in a word. `largest` is not negative, and a NaN wins.
__device__ inline uint32_t larger_magnitudes(uint32_t largest, uint32_t pair) {
  return bit_cast<uint32_t>(
      __hmax2_nan(bit_cast<__nv_bfloat162>(largest), __habs2(bit_cast<__nv_bfloat162>(pair))));
}

template <int kCount>
__device__ float largest_magnitude(const EightChannels (&chunks)[kCount]) {
  Words<1> largest{};
#pragma unroll
  for (int i = 0; i < 4 * kCount; ++i)
    largest[0] = larger_magnitudes(largest[0], chunks[i / 4][i % 4]);
  const Floats<2> pair = unpack_bf16(largest);
  return max_or_nan(pair[0], pair[1]);
}

}  // namespace thor_trt
