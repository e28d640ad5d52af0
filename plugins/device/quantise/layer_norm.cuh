// Layer or RMS norm of the rows that a block streams, with its gain and shift in registers.
#pragma once

#include <climits>

#include "device/base/rows.cuh"
#include "device/quantise/quantise.h"

namespace thor_trt {

// Thread t holds `kColumns` columns from t * kColumns on, and zeros past the row's end.
template <int kColumns>
class Normaliser {
 public:
  __device__ Normaliser(const LayerNorm& norm, int columns)
      : norm_(norm), columns_(columns), per_column_(1.0f / columns) {}

  // Call before a row is in registers: they cannot also hold the loads for a new group.
  __device__ __forceinline__ void move_to(int row) {
    if (static_cast<uint32_t>(row - group_start_) >= group_rows_) load_group_of(row);
  }

  __device__ __forceinline__ void operator()(Floats<kColumns>& x, BlockReducer& reducer) const {
    float2 moments = mean_and_variance(x, reducer);
    if (moments.x * moments.x > kMostCancellation * moments.y) {
#pragma unroll
      for (int i = 0; i < kColumns; ++i) x[i] -= has_piece(i / kPiece * kPiece) ? moments.x : 0;
      moments = mean_and_variance(x, reducer);
    }
    const float factor = rsqrtf(fmaxf(moments.y, 0) + norm_.epsilon), offset = -moments.x * factor;
#pragma unroll
    for (int i = 0; i < kColumns; ++i) x[i] = fmaf(fmaf(x[i], factor, offset), gain_[i], shift_[i]);
  }

 private:
  static constexpr int kPiece = 16;  // Every row's length is a multiple.
  // Past this ratio of squared mean to variance, E[x^2] - mean^2 loses too many bits.
  static constexpr float kMostCancellation = 4;

  __device__ bool is_rms() const { return norm_.kind == LayerNorm::Kind::kRms; }
  __device__ bool has_piece(int first) const { return threadIdx.x * kColumns + first < columns_; }

  __device__ __forceinline__ void load_group_of(int row) {
    const bool modulated = norm_.kind == LayerNorm::Kind::kModulated;
    const bool weighted = norm_.kind == LayerNorm::Kind::kAffine || is_rms();
    group_rows_ = modulated ? norm_.scale.rows_per_group : INT_MAX;
    const int group = row / group_rows_;
    group_start_ = group * group_rows_;
#pragma unroll
    for (int first = 0; first < kColumns; first += kPiece) {
      const int column = threadIdx.x * kColumns + first;
      const bool valid = has_piece(first);
      Floats<kPiece> gain{}, shift{};
      if (valid && weighted) {
        gain = load<Floats<kPiece>>(norm_.weight + column);
        if (!is_rms()) shift = load<Floats<kPiece>>(norm_.bias + column);
      } else if (valid && modulated) {
        gain = load_modulation<kPiece>(norm_.scale, group, column);
        shift = load_modulation<kPiece>(norm_.shift, group, column);
      }
#pragma unroll
      for (int i = 0; i < kPiece; ++i) {
        gain_[first + i] = gain[i] + (valid && !weighted);
        shift_[first + i] = shift[i];
      }
    }
  }

  __device__ float2 mean_and_variance(const Floats<kColumns>& x, BlockReducer& reducer) const {
    float even = x[0], odd = x[1];
#pragma unroll
    for (int i = 2; i < kColumns; i += 2) even += x[i], odd += x[i + 1];
    const float2 sums = reducer.sums(even + odd, sum_of_squares(x));
    const float mean = is_rms() ? 0 : sums.x * per_column_;
    return {mean, fmaf(-mean, mean, sums.y * per_column_)};
  }

  const LayerNorm& norm_;
  int columns_;
  float per_column_;
  int group_start_ = 0;
  uint32_t group_rows_ = 0;
  float gain_[kColumns], shift_[kColumns];
};

}  // namespace thor_trt
