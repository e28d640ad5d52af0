// Streams rows of Q or K through the RMS norm across heads and RoPE. A thread keeps 16 channels.
#pragma once

#include "device/attention/attention.h"
#include "device/base/rows.cuh"

namespace thor_trt {

class NormRope {
  using ValueRing = WarpRing<2>;  // The larger of its two forms.
  using RopeRing = WarpRing<1>;

 public:
  static constexpr int kChannels = 16;
  static constexpr int kThreadsPerHead = kHeadWidth / kChannels;
  static constexpr int kMaxThreads = kMaxHeads * kThreadsPerHead;
  using Values = Floats<kChannels>;

  static int threads(int heads) { return round_up(heads * kThreadsPerHead, kWarp); }
  static int shared_bytes(int heads) {
    return BlockReducer::kBytes +
           threads(heads) * (ValueRing::kBytesPerThread + RopeRing::kBytesPerThread);
  }

  // Threads past the last head see zeros. `rope` may be null.
  __device__ NormRope(int heads, const uint8_t* gain, float epsilon, const float* rope)
      : width_(heads * kHeadWidth), epsilon_(epsilon), rope_(rope) {
    if (active()) gain_ = unpack_bf16(load<Words<kChannels / 2>>(gain + 2 * channel()));
  }

  __device__ static int channel() { return threadIdx.x * kChannels; }
  __device__ bool active() const { return channel() < width_; }

  // Calls `consume(i, values)` with token `token_at(i)`, for i below `count`. Rows in E4M3 have
  // a scale for each token.
  template <Format kRows = Format::kBf16, class TokenAt, class Consume>
  __device__ void stream(const HeadRows& rows, int batch, int count, TokenAt token_at,
                         Consume consume, const float* row_scales = nullptr) const {
    constexpr int kBytes = element_bits(kRows) / 8;
    using Ring = WarpRing<kChannels * kBytes / kChunkBytes>;
    uint8_t* memory = dynamic_shared() + BlockReducer::kBytes;
    BlockReducer reducer(memory - BlockReducer::kBytes);
    const Ring values(memory);
    const RopeRing rotations(memory + blockDim.x * ValueRing::kBytesPerThread);
    const int warp_offset = threadIdx.x / kWarp * Ring::kStageBytes;
    const uint8_t* first_row = rows.data + batch * rows.batch_bytes + warp_offset;
    const float per_channel = 1.0f / width_;

    const auto fill = [&](int i, int stage) {
      const int token = token_at(i);
      values.fill(stage, first_row + token * rows.row_bytes, kBytes * width_ - warp_offset);
      if (rope_)
        rotations.fill(stage, reinterpret_cast<const uint8_t*>(rope_ + token * kHeadWidth));
    };
    stream_rows(count, fill, [&](int i, int stage) {
      const float unit = kRows == Format::kE4m3 ? row_scales[batch * rows.tokens + token_at(i)] : 1;
      Values x =
          unpack(values.template read<Words<kChannels * kBytes / 4>>(stage, threadIdx.x % kWarp));
      const float squares = reducer.sums(sum_of_squares(x), 0).x * unit * unit;
      const float factor = unit * rsqrtf(squares * per_channel + epsilon_);
#pragma unroll
      for (int c = 0; c < kChannels; ++c) x[c] = x[c] * factor * gain_[c];
      if (rope_) rotate(x, rotations.read<Values>(stage, threadIdx.x % kThreadsPerHead));
      consume(i, x);
    });
  }

 private:
  __device__ static Values unpack(const Words<kChannels / 2>& bf16) { return unpack_bf16(bf16); }

  __device__ static Values unpack(const Words<kChannels / 4>& e4m3) {
    Values x;
#pragma unroll
    for (int c = 0; c < kChannels; c += 2) {
      const uint32_t pair = e4m3_pair_to_half(e4m3[c / 4] >> c % 4 * 8);
      x[c] = __low2float(bit_cast<__half2>(pair)), x[c + 1] = __high2float(bit_cast<__half2>(pair));
    }
    return x;
  }

  __device__ static void rotate(Values& x, const Values& rotations) {
#pragma unroll
    for (int c = 0; c < kChannels; c += 2) {
      const float a = x[c], b = x[c + 1], cosine = rotations[c], sine = rotations[c + 1];
      x[c] = a * cosine - b * sine;
      x[c + 1] = a * sine + b * cosine;
    }
  }

  int width_;
  float epsilon_;
  const float* rope_;
  Values gain_{};
};

}  // namespace thor_trt
