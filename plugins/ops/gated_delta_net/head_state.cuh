// One value head's S in a block's registers, and the records from which drafts are applied to it.
#pragma once

#include "ops/gated_delta_net/layer.cuh"

namespace thor_trt::gated_delta_net {

constexpr int kHeadWarps = 8, kHeadThreads = kHeadWarps * kWarp;
constexpr int kWarpRows = kWidth / kHeadWarps, kLaneFeatures = kWidth / kWarp;

// A head's part of `records`, or a copy in shared memory.
struct alignas(kChunkBytes) Records {
  struct Draft {
    float k[kWidth], delta[kWidth];
  };

  float first_position, count, decays[kWidth - 2];
  Draft drafts[kMaxDrafts];  // The tensor has only `max_drafts` of them.

  __device__ static Records* of(const Layer& layer, int64_t slot, int head) {
    const int64_t row = (slot * layer.value_heads + head) * layer.record_rows();
    return reinterpret_cast<Records*>(layer.records + row * kWidth);
  }

  // The fetches are asynchronous, and by one warp.
  __device__ void fetch_header(const Records& source) {
    constexpr int kFloats = kChunkBytes / sizeof(float);
    const int first = lane_index() * kFloats;
    if (first < 2 + kMaxDrafts) {
      copy_chunk_async(&first_position + first, &source.first_position + first);
    }
  }

  __device__ void fetch_drafts(const Records& source, int begin, int end) {
    const int feature = lane_index() * kLaneFeatures;
#pragma unroll 1
    for (int i = begin; i < end; ++i) {
      copy_chunk_async(drafts[i].k + feature, source.drafts[i].k + feature);
      copy_chunk_async(drafts[i].delta + feature, source.drafts[i].delta + feature);
    }
  }

  // The drafts before `position`. They are within the tensor whatever it holds.
  __device__ int accepted(const Layer& layer, int position) const {
    const float passed = fminf(position - first_position, count);
    return position > 0 && passed >= 1 ? static_cast<int>(fminf(passed, layer.max_drafts)) : 0;
  }
};

// One of `kParts` runs of a head's columns: 16 rows a warp, and a few columns a lane. A column's
// arithmetic does not depend on `kParts`.
template <int kParts>
class HeadState {
 public:
  static constexpr int kColumns = kLaneFeatures / kParts;
  using Columns = Floats<kColumns>;

  __device__ static int first_row() { return threadIdx.x / kWarp * kWarpRows; }
  __device__ static int column() { return (blockIdx.x % kParts * kWarp + lane_index()) * kColumns; }

  __device__ HeadState(const Layer& layer, int64_t slot, int head)
      : first_(((slot * layer.value_heads + head) * kWidth + first_row()) * kWidth + column()) {
#pragma unroll
    for (int r = 0; r < kWarpRows; ++r) rows_[r] = load_now(layer.state + first_ + r * kWidth);
  }

  __device__ void clear() {
#pragma unroll
    for (int r = 0; r < kWarpRows; ++r) rows_[r] = {};
  }

  // This warp's share of S^T x.
  __device__ Columns times(const float (&x)[kWidth]) const {
    const auto own = load<Floats<kWarpRows>>(x + first_row());
    Columns sums{};
#pragma unroll
    for (int r = 0; r < kWarpRows; ++r) {
#pragma unroll
      for (int c = 0; c < kColumns; ++c) sums[c] = fmaf(own[r], rows_[r][c], sums[c]);
    }
    return sums;
  }

  // S <- decay S + k delta^T. The roundings are spelt out, since a replay must repeat them.
  __device__ void update(float decay, const float (&k)[kWidth], const Columns& delta) {
    const auto own = load<Floats<kWarpRows>>(k + first_row());
#pragma unroll
    for (int r = 0; r < kWarpRows; ++r) {
#pragma unroll
      for (int c = 0; c < kColumns; ++c) {
        rows_[r][c] = fmaf(own[r], delta[c], __fmul_rn(decay, rows_[r][c]));
      }
    }
  }

  __device__ void replay(const Records& records, int count) {
#pragma unroll 1
    for (int i = 0; i < count; ++i) {
      const Records::Draft& draft = records.drafts[i];
      update(records.decays[i], draft.k, load<Columns>(draft.delta + column()));
    }
  }

  __device__ void store_next(const Layer& layer) const {
#pragma unroll
    for (int r = 0; r < kWarpRows; ++r) store(layer.next_state + first_ + r * kWidth, rows_[r]);
  }

 private:
  // The compiler would move a plain load past the test of the slot.
  __device__ static Columns load_now(const float* address) {
    Columns x;
    if constexpr (kColumns == 4) {
      asm volatile("ld.global.v4.f32 {%0, %1, %2, %3}, [%4];"
                   : "=f"(x[0]), "=f"(x[1]), "=f"(x[2]), "=f"(x[3])
                   : "l"(address)
                   : "memory");
    } else {
      static_assert(kColumns == 2);
      asm volatile("ld.global.v2.f32 {%0, %1}, [%2];"
                   : "=f"(x[0]), "=f"(x[1])
                   : "l"(address)
                   : "memory");
    }
    return x;
  }

  int64_t first_;
  Columns rows_[kWarpRows];
};

}  // namespace thor_trt::gated_delta_net
