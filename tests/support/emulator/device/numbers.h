// The small floating-point formats, in plain arithmetic that a CPU test can run too.
#pragma once

#include <cmath>
#include <cstdint>
#include <cstring>

#ifdef __CUDACC__
#define EMULATOR_FUNCTION __host__ __device__ __forceinline__
#else
#define EMULATOR_FUNCTION inline
#endif

namespace emulator {

enum class Format : uint32_t { kF16, kBf16, kE4m3, kE5m2, kE2m1, kUint8, kInt8 };

EMULATOR_FUNCTION uint32_t field(uint64_t word, int first_bit, int bits) {
  return word >> first_bit & ((1u << bits) - 1);
}

EMULATOR_FUNCTION int bit_width(Format format) {
  return format <= Format::kBf16 ? 16 : format == Format::kE2m1 ? 4 : 8;
}

EMULATOR_FUNCTION float as_float(uint32_t bits) {
  float value;
  memcpy(&value, &bits, sizeof value);
  return value;
}

// Moves the fields to FP32's places and corrects the bias, which suits subnormals as well.
template <int kExponentBits, int kMantissaBits>
EMULATOR_FUNCTION float widen_finite(uint32_t code) {
  constexpr int kBits = kExponentBits + kMantissaBits, kBias = (1 << (kExponentBits - 1)) - 1;
  return as_float(field(code, kBits, 1) << 31 | field(code, 0, kBits) << (23 - kMantissaBits)) *
         as_float((254 - kBias) << 23);
}

// Bits above the format's width are ignored.
EMULATOR_FUNCTION float widen(uint32_t code, Format format) {
  if (format == Format::kBf16) return as_float(code << 16);
  if (format == Format::kUint8) return static_cast<uint8_t>(code);
  if (format == Format::kInt8) return static_cast<int8_t>(code);
  if (format == Format::kE2m1) return widen_finite<2, 1>(code);
  if (format == Format::kE4m3) return field(code, 0, 7) == 0x7f ? NAN : widen_finite<4, 3>(code);
  const uint32_t half = format == Format::kE5m2 ? code << 8 : code;
  const float value = widen_finite<5, 10>(half);
  return field(half, 10, 5) < 31 ? value : field(half, 0, 10) ? NAN : value * INFINITY;
}

// cvt.rn.satfinite: ties go to the even code, and NaN to the largest positive one.
EMULATOR_FUNCTION uint32_t round_to_e2m1(float value) {
  if (value != value) return 7;
  uint32_t code = copysignf(1, value) < 0 ? 8 : 0;
  for (uint32_t below = 0; below < 7; ++below) {
    const float middle = (widen_finite<2, 1>(below) + widen_finite<2, 1>(below + 1)) / 2;
    code += below % 2 ? fabsf(value) >= middle : fabsf(value) > middle;
  }
  return code;
}

}  // namespace emulator
