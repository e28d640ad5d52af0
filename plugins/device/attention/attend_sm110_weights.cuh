// Thor's softmax weights. A warp's exponential keeps the special-function unit busy for eight
// cycles, and a polynomial in its place takes seven more instructions. With one weight in eight as
// a polynomial, that unit and the issue of instructions need about the same time.
#pragma once

#include "device/attention/softmax.cuh"

namespace thor_trt::attend_sm110_parts {

struct MixedWeights {
  __device__ static float weight(float score, float unit, float offset, int entry) {
    return key_of(entry) >= kKeyBlock * 7 / 8 ? polynomial(score, unit, offset)
                                              : HardwareWeights::weight(score, unit, offset, entry);
  }

 private:
  // 2^x as 2^round(x) times a quartic in the rest, to within 4e-6. A cubic would round one weight
  // in a thousand to another E4M3 value than the definition's. x is first mapped from [-23, 9] to
  // [0, 1], where clamping costs no instruction.
  __device__ static float polynomial(float score, float unit, float offset) {
    constexpr float kLowest = -23, kRange = 32, kRounder = 0x1.8p23f + kLowest;
    constexpr int kMantissaBits = 23;
    const float place = __saturatef(fmaf(score, unit / kRange, (offset - kLowest) / kRange));
    const float whole = fmaf(place, kRange, kRounder);  // round(x) is in its low bits.
    const float rest = fmaf(place, kRange, kRounder - whole);
    float power = fmaf(rest, 0.009582853f, 0.05590643f);
    power = fmaf(rest, fmaf(rest, fmaf(rest, power, 0.24024099f), 0.69312419f), 1);
    return __uint_as_float(__float_as_uint(power) + (__float_as_uint(whole) << kMantissaBits));
  }
};

// The polynomial loses a NaN, which in BF16 could be one key's alone; an INT8 key's is in the scale
// that it shares
// with keys that take no polynomial. VSA's scales already cost it an instruction for each score.
template <Format kFormat, bool kVsa>
using WeightMethod =
    std::conditional_t<kFormat == Format::kE4m3 && !kVsa, MixedWeights, HardwareWeights>;

}  // namespace thor_trt::attend_sm110_parts
