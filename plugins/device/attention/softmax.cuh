// The running softmax of 16 queries per warp. Its sums are laid out as the scores are.
//
// A row's weights are relative to its reference, which is one of its earlier maxima. It follows the
// maximum only once a weight would pass E4M3's largest value, so the sums seldom change their unit.
#pragma once

#include "device/attention/scores.cuh"

namespace thor_trt {

constexpr int kOutputCount = kHeadWidth / 2;  // Per thread.
using Outputs = float[kOutputCount];

// The softmax weights as the left operand of their product with V, four words per instruction.
template <Format kFormat>
using Weights = uint32_t[kScoreCount * element_bits(kFormat) / 32];

// A weight is 2^(score * unit + offset), which is under 2^9. `entry` is the score's index.
struct HardwareWeights {
  __device__ static float weight(float score, float unit, float offset, int /*entry*/) {
    return fast_exp2(fmaf(score, unit, offset));
  }
};

// `Score` is what `share_scale` leaves in the scores' words.
template <Format kFormat, class Score>
class RunningSoftmax {
  static constexpr bool kWhole = std::is_integral_v<Score>;

 public:
  __device__ explicit RunningSoftmax(Floats<2> query_scales = {1, 1})
      : query_units_{query_scales[0] * kLog2EOverRootWidth, query_scales[1] * kLog2EOverRootWidth} {
  }

  // Masks a step's missing keys and takes in its maxima. Gives the factor by which each row's
  // earlier sums shrink.
  template <class Valid>
  __device__ Floats<2> raise_references(Scores<kFormat>& scores, Valid valid,
                                        TileScales key_scales) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      float& unit = units_[i / 2][i % 2];
      unit =
          kFormat == Format::kBf16 ? kLog2EOverRootWidth : query_units_[i / 2] * key_scales[i % 2];
      if (kWhole) unit = max_or_nan(unit, kSmallestUnit);
    }
    // The rare branch comes second so that the compiler keeps the maxima ahead of what follows.
    Floats<2> maxima = maxima_of(scores);
    if (!valid.all()) {
      valid.mask(scores, bit_cast<std::decay_t<decltype(scores[0])>>(lowest()));
      maxima = maxima_of(scores);
    }
    Floats<2> decay;
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const float before = references_[row];
      if (maxima[row] > before + kLag) references_[row] = maxima[row];
      decay[row] = fast_exp2(before - references_[row]);
      totals_[row] *= decay[row];
    }
    return decay;
  }

  // Of the scores from `kBegin` up to `kEnd`.
  template <class Method = HardwareWeights, int kBegin = 0, int kEnd = kScoreCount>
  __device__ void weigh(const Scores<kFormat>& scores, Weights<kFormat>& weights) {
    const float offsets[] = {kWeightExponent - references_[0], kWeightExponent - references_[1]};
#pragma unroll
    for (int first = kBegin; first < kEnd; first += 8) {
      float w[8];
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        const int row = row_of(i);
        w[i] = Method::weight(bit_cast<Score>(scores[first + i]), units_[row][tile_of(first)],
                              offsets[row], first + i);
        totals_[row] += w[i];
      }
      if constexpr (kFormat == Format::kE4m3) {
        weights[first / 4] = pack_weights(w[0], w[1], w[4], w[5]);
        weights[first / 4 + 1] = pack_weights(w[2], w[3], w[6], w[7]);
      } else {
#pragma unroll
        for (int i = 0; i < 8; i += 2) weights[(first + i) / 2] = pack_bf16(w[i], w[i + 1]);
      }
    }
  }

  // What turns each row's sums, which are in units of `unit`, into its result.
  __device__ Floats<2> normalisers(float unit) const {
    Floats<2> factors;
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const float half = totals_[row] + __shfl_xor_sync(kAllLanes, totals_[row], 1);
      factors[row] = __fdividef(unit, half + __shfl_xor_sync(kAllLanes, half, 2));
    }
    return factors;
  }

 private:
  // As pack_e4m3, in the form for which Thor's assembler needs no third instruction.
  __device__ static uint32_t pack_weights(float a, float b, float c, float d) {
#if __CUDA_ARCH__ < 890  // Ampere converts in software.
    return pack_e4m3(a, b, c, d);
#else
    uint32_t word;
    asm("{\n"
        ".reg .b16 low, high;\n"
        "cvt.rn.satfinite.e4m3x2.f32 low, %2, %1;\n"
        "cvt.rn.satfinite.e4m3x2.f32 high, %4, %3;\n"
        "mov.b32 %0, {low, high};\n"
        "}"
        : "=r"(word)
        : "f"(a), "f"(b), "f"(c), "f"(d));
    return word;
#endif
  }

  __device__ static Score lowest() {
    return bit_cast<Score>(kWhole ? uint32_t{1} << 31 : __float_as_uint(-INFINITY));
  }

  // As exponents of two.
  __device__ Floats<2> maxima_of(const Scores<kFormat>& scores) const {
    Score partial[2][2];
#pragma unroll
    for (int i = 0; i < kScoreCount; ++i) {
      Score& largest = partial[row_of(i)][tile_of(i)];
      const auto score = bit_cast<Score>(scores[i]);
      largest = key_of(i) % kTileTokens == 0 ? score : max(largest, score);
    }
    Floats<2> maxima;
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      float largest = fmaxf(__fmul_rn(partial[row][0], units_[row][0]),
                            __fmul_rn(partial[row][1], units_[row][1]));
      largest = fmaxf(largest, __shfl_xor_sync(kAllLanes, largest, 1));
      maxima[row] = fmaxf(largest, __shfl_xor_sync(kAllLanes, largest, 2));
    }
    return maxima;
  }

  static constexpr float kLog2EOverRootWidth = 1.4426950409f / 11.3137084990f;
  static constexpr float kWeightExponent = 8;  // Lifts the weights into E4M3's normal range.
  static constexpr float kLag = 0.8f;          // 2^8.8 is just under 448.
  // Whole numbers have no infinity. At this unit the lowest still weighs nothing, and real scores
  // are all close to zero, as they are at any smaller one.
  static constexpr float kSmallestUnit = 0x1p-26f;

  // All but the totals are exponents of two.
  Floats<2> query_units_;
  TileScales units_[2];
  Floats<2> references_ = {-INFINITY, -INFINITY}, totals_ = {};
};

}  // namespace thor_trt
