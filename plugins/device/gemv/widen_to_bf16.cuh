// Stored weights as BF16, exactly, by bit operations that every GPU has.
#pragma once

#include "device/base/numbers.cuh"

namespace thor_trt {

constexpr float kNvfp4Unit = 0x1p8f;  // Widened NVFP4 values are this much too small.

constexpr uint32_t kE2m1Bits = 0x81c081c0;  // Where codes lie in a pair of BF16s.

constexpr float widened_unit(Format format) { return format == Format::kNvfp4 ? kNvfp4Unit : 1; }

// Unlike __byte_perm it obeys a selector's top bit, which spreads the byte's sign.
__device__ inline uint32_t permute_bytes(uint32_t low, uint32_t high, uint32_t selectors) {
  asm("prmt.b32 %0, %0, %1, %2;" : "+r"(low) : "r"(high), "r"(selectors));
  return low;
}

__device__ inline __nv_bfloat162 times(uint32_t pair, __nv_bfloat162 factors) {
  return __hmul2(bit_cast<__nv_bfloat162>(pair), factors);
}

// `selectors` name two bytes, each followed by its sign. Their bits, placed in a BF16, are 2^120
// too small, subnormals too.
__device__ inline uint32_t e4m3_bytes_to_bf16(uint32_t low, uint32_t high, uint32_t selectors) {
  const uint32_t bits = permute_bytes(low, high, selectors) << 4 & 0x87f087f0;
  return bit_cast<uint32_t>(times(bits, __float2bfloat162_rn(0x1p120f)));
}

// The low or high two bytes.
__device__ inline uint32_t e4m3_pair_to_bf16(uint32_t word, int half) {
  return e4m3_bytes_to_bf16(word, 0, 0x9180 + half * 0x2222);
}

__device__ inline Words<4> e4m3_to_bf16(uint32_t low, uint32_t high) {
  return {e4m3_pair_to_bf16(low, 0), e4m3_pair_to_bf16(low, 1), e4m3_pair_to_bf16(high, 0),
          e4m3_pair_to_bf16(high, 1)};
}

// Eight BF16 values in the order 0, 4, 1, 5, 2, 6, 3, 7.
__device__ inline Words<4> crossed(const Words<4>& values) {
  return {__byte_perm(values[0], values[2], 0x5410), __byte_perm(values[0], values[2], 0x7632),
          __byte_perm(values[1], values[3], 0x5410), __byte_perm(values[1], values[3], 0x7632)};
}

// Where `crossed` puts a value.
constexpr int crossed_place(int index) { return index % 4 * 2 + index / 4; }

// Eight codes, placed in BF16s and multiplied, in that order. It takes a fifth fewer instructions
// than their own order, since neighbouring codes share their shifts.
__device__ inline Words<4> crossed_e2m1_times(uint32_t codes, __nv_bfloat162 scale) {
  const auto select_signs = [](uint32_t signs, uint32_t magnitudes) {
    asm("lop3.b32 %0, %0, %1, 0x88008800, 0xe4;" : "+r"(signs) : "r"(magnitudes));
    return signs;
  };
  const auto pair = [&](uint32_t bits) {
    return bit_cast<uint32_t>(times(bits & kE2m1Bits, scale));
  };
  const uint32_t low = select_signs(codes << 8, codes << 2), high = select_signs(codes, codes >> 6);
  return {pair(low << 4), pair(low), pair(high << 4), pair(high)};
}

// Values 8 * `index` to 8 * `index` + 7 of a lane's 16 bytes, in their own order or crossed.
template <Format kFormat, bool kCrossed>
__device__ __forceinline__ Words<4> widen(const Words<4>& data, uint32_t scales, int index) {
  if constexpr (kFormat == Format::kBf16) {
    return kCrossed ? crossed(data) : data;
  } else if constexpr (kFormat == Format::kE4m3 && kCrossed) {
    Words<4> pairs;
#pragma unroll
    for (int i = 0; i < 4; ++i)
      pairs[i] = e4m3_bytes_to_bf16(data[2 * index], data[2 * index + 1], 0xc480 + i * 0x1111);
    return pairs;
  } else if constexpr (kFormat == Format::kE4m3) {
    return e4m3_to_bf16(data[2 * index], data[2 * index + 1]);
  } else {
    // A code's bits, placed in a BF16, are 2^126 too small. The scale has room for most of that.
    const __nv_bfloat162 both = times(e4m3_pair_to_bf16(scales, threadIdx.x % 2),
                                      __float2bfloat162_rn(0x1p126f / kNvfp4Unit));
    const __nv_bfloat162 scale = index < 2 ? __low2bfloat162(both) : __high2bfloat162(both);
    if constexpr (kCrossed) return crossed_e2m1_times(data[index], scale);
    const uint32_t even = data[index] & 0x0f0f0f0f, odd = data[index] >> 4 & 0x0f0f0f0f;
    Words<4> pairs;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const uint32_t codes = permute_bytes(even, odd, 0x8480 + i * 0x0101);
      // One product makes two shifted copies, for the sign and for the magnitude.
      pairs[i] = bit_cast<uint32_t>(times(codes * 0x1040 & kE2m1Bits, scale));
    }
    return pairs;
  }
}

}  // namespace thor_trt
