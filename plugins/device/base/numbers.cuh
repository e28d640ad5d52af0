// BF16, E4M3 and NVFP4 in registers. python/thor_trt/formats.py is the specification.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_fp4.h>
#include <cuda_fp8.h>

#include "device/base/matrix.h"
#include "device/base/memory.cuh"

namespace thor_trt {

constexpr float kE4m3Max = 448;
constexpr float kE2m1Max = 6;

template <class To, class From>
__device__ To bit_cast(const From& from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof(To));
  return to;
}

// Unlike fmaxf it keeps a NaN, so that a bad input shows in the output.
__device__ inline float max_or_nan(float a, float b) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

template <int kCount>
__device__ float largest_magnitude(const float* values) {
  float even = fabsf(values[0]), odd = fabsf(values[1]);
#pragma unroll
  for (int i = 2; i < kCount; i += 2) {
    even = max_or_nan(even, fabsf(values[i]));
    odd = max_or_nan(odd, fabsf(values[i + 1]));
  }
  return max_or_nan(even, odd);
}

// The global scale of activations whose magnitudes are at most `bound`.
template <Format kFormat>
__device__ float scale_for(float bound) {
  constexpr float kSmallestBound = 0x1p-60f;
  constexpr float kLargest = kFormat == Format::kNvfp4 ? kE4m3Max * kE2m1Max : kE4m3Max;
  return max_or_nan(bound, kSmallestBound) * (1 / kLargest);
}

__device__ inline float fast_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// Rounded as 1 / x is, where both x and the result are normal; it leaves out the other cases'
// branch.
__device__ inline float reciprocal(float x) {
  float estimate;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(estimate) : "f"(x));
  return fmaf(estimate, fmaf(-x, estimate, 1), estimate);
}

template <int kWords>
__device__ Floats<2 * kWords> unpack_bf16(const Words<kWords>& words) {
  Floats<2 * kWords> values;
#pragma unroll
  for (int i = 0; i < kWords; ++i) {
    values[2 * i] = __uint_as_float(words[i] << 16);
    values[2 * i + 1] = __uint_as_float(words[i] & 0xffff0000u);
  }
  return values;
}

__device__ inline uint32_t pack_bf16(float low, float high) {
  return bit_cast<uint32_t>(__floats2bfloat162_rn(low, high));
}

template <int kCount>
__device__ Words<kCount / 2> pack_bf16(const float* values) {
  Words<kCount / 2> words;
#pragma unroll
  for (int i = 0; i < kCount / 2; ++i) words[i] = pack_bf16(values[2 * i], values[2 * i + 1]);
  return words;
}

__device__ inline uint32_t pack_e4m3(float a, float b, float c, float d) {
  const uint32_t low = __nv_cvt_float2_to_fp8x2({a, b}, __NV_SATFINITE, __NV_E4M3);
  const uint32_t high = __nv_cvt_float2_to_fp8x2({c, d}, __NV_SATFINITE, __NV_E4M3);
  return low | high << 16;
}

template <int kCount>
__device__ Words<kCount / 4> pack_e4m3(const float* values, float factor) {
  Words<kCount / 4> words;
#pragma unroll
  for (int i = 0; i < kCount / 4; ++i) {
    const float* v = values + 4 * i;
    words[i] = pack_e4m3(v[0] * factor, v[1] * factor, v[2] * factor, v[3] * factor);
  }
  return words;
}

// Of the low two bytes. Every E4M3 value is exact in FP16.
__device__ inline uint32_t e4m3_pair_to_half(uint32_t pair) {
  return bit_cast<uint32_t>(__nv_cvt_fp8x2_to_halfraw2(static_cast<uint16_t>(pair), __NV_E4M3));
}

__device__ inline float e4m3_to_float(uint32_t byte) {
  return __low2float(bit_cast<__half2>(e4m3_pair_to_half(byte)));
}

// Both give the same bytes. Only Thor's tuned tactics use its instruction, so that `portable` can
// judge it.
enum class Fp4Rounding { kSoftware, kHardware };

// Eight E2M1 codes, the first in the lowest nibble.
__device__ inline uint32_t convert_to_e2m1(const float* values) {
  uint32_t codes = 0;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const float2 pair{values[2 * i], values[2 * i + 1]};
    codes |= uint32_t{__nv_cvt_float2_to_fp4x2(pair, __NV_E2M1, cudaRoundNearest)} << 8 * i;
  }
  return codes;
}

// The same in software. Magnitudes must be under 7.
__device__ inline uint32_t pack_e2m1(const float* values) {
  // The code is min(2x, x + 2, x/2 + 4), rounded; adding 2^23 does that and leaves it in the low
  // bits.
  constexpr float kRounder = 0x1p23f;
  constexpr uint32_t kRounderBits = 0x4b000000u;
  uint32_t codes = 0, signs = 0;
#pragma unroll
  for (int i = 7; i >= 0; --i) {
    const float size = fabsf(values[i]);
    codes = 16 * codes + __vimin3_u32(__float_as_uint(fmaf(size, 2, kRounder)),
                                      __float_as_uint(__fadd_rn(size, kRounder + 2)),
                                      __float_as_uint(fmaf(size, 0.5f, kRounder + 4)));
    signs = __funnelshift_l(__float_as_uint(values[i]), signs, 4);
  }
  return (codes - kRounderBits * 0x11111111u) | (signs & 0x88888888u);
}

// The scale of an NVFP4 block of `values * factor`, and the rounding of those values.
class Nvfp4Block {
 public:
  __device__ Nvfp4Block(float largest_magnitude, float factor) {
    const float wanted = __fmul_rn(largest_magnitude * factor, 1 / kE2m1Max);
    scale_ = __nv_cvt_float_to_fp8(wanted, __NV_SATFINITE, __NV_E4M3);
    factor_ = scale_ ? factor * reciprocal(e4m3_to_float(scale_)) : 0;
    saturates_ = !(largest_magnitude * factor_ < 7);  // Only where the scale is subnormal.
  }

  __device__ uint8_t scale() const { return scale_; }

  template <int kCount, Fp4Rounding kRounding>
  __device__ Words<kCount / 8> pack(const float* values) const {
    float scaled[kCount];
#pragma unroll
    for (int i = 0; i < kCount; ++i) scaled[i] = __fmul_rn(values[i], factor_);
    if (saturates_) {
#pragma unroll
      for (float& value : scaled) value = fmaxf(fminf(value, kE2m1Max), -kE2m1Max);
    }
    Words<kCount / 8> words;
#pragma unroll
    for (int i = 0; i < kCount / 8; ++i) {
      words[i] = kRounding == Fp4Rounding::kHardware ? convert_to_e2m1(scaled + 8 * i)
                                                     : pack_e2m1(scaled + 8 * i);
    }
    return words;
  }

 private:
  uint8_t scale_;
  float factor_;
  bool saturates_;
};

// One byte for each of the low four E2M1 codes: its magnitude's entry in `table`, with its sign.
__device__ inline uint32_t look_up_e2m1(uint32_t codes, const Words<2>& table) {
  // A selector's top bit makes prmt spread the byte's sign, which turns 0x80 into 0xff.
  uint32_t spread;
  asm("prmt.b32 %0, 0x80808080, 0x80808080, %1;" : "=r"(spread) : "r"(codes));
  return __byte_perm(table[0], table[1], codes & 0x7777) ^ (spread << 1 & 0x80808080u);
}

// The byte of (row, column) in swizzled scales that have `columns` per row, a multiple of 4.
__device__ inline int64_t swizzled_scale_offset(uint32_t row, uint32_t column, uint32_t columns) {
  return int64_t{row / kScaleTileRows * kScaleTileRows} * columns +
         (column / 4 * 512 + row % 32 * 16 + row / 32 % 4 * 4 + column % 4);
}

__device__ inline uint8_t& block_scale(const Matrix& matrix, uint32_t row, uint32_t column) {
  const uint32_t columns = static_cast<uint32_t>(matrix.columns) / kNvfp4Block;
  return matrix.block_scales[swizzled_scale_offset(row, column / kNvfp4Block, columns)];
}

template <int kCount>
__device__ Floats<kCount> load_modulation(const ModulationRow& row, int64_t group, int column) {
  auto sum = load<Floats<kCount>>(row.table + column);
  const auto values = load<Floats<kCount>>(row.values + group * row.group_stride + column);
#pragma unroll
  for (int i = 0; i < kCount; ++i) sum[i] += values[i];
  return sum;
}

// GELU's tanh form as x * sigmoid(2u), which unlike tanh.approx stays accurate for negative x.
__device__ inline float gelu(float x) {
  constexpr float kLinear = -2 * 0.7978845608f * 1.4426950409f, kCubic = kLinear * 0.044715f;
  return __fdividef(x, 1 + fast_exp2(x * fmaf(x * x, kCubic, kLinear)));
}

}  // namespace thor_trt
