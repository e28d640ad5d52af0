// One value head's S in a block's registers, and the records from which drafts are applied to it.
#pragma once

#include "ops/gated_delta_net/layer.cuh"

namespace thor_trt::gated_delta_net {

constexpr int kHeadWarps = 8, kHeadThreads = kHeadWarps * kWarp;
constexpr int kWarpRows = kWidth / kHeadWarps, kLaneColumns = kWidth / kWarp;
using Columns = Floats<kLaneColumns>;

// 16 rows a warp, and four columns a lane.
class HeadState {
 public:
  __device__ static int first_row() { return threadIdx.x / kWarp * kWarpRows; }
  __device__ static int column() { return lane_index() * kLaneColumns; }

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
    Columns sums{};
#pragma unroll
    for (int r = 0; r < kWarpRows; ++r) {
#pragma unroll
      for (int c = 0; c < kLaneColumns; ++c)
        sums[c] = fmaf(x[first_row() + r], rows_[r][c], sums[c]);
    }
    return sums;
  }

  // S <- decay S + k delta^T. The roundings are spelt out, since a replay must repeat them.
  __device__ void update(float decay, const float (&k)[kWidth], const Columns& delta) {
#pragma unroll
    for (int r = 0; r < kWarpRows; ++r) {
#pragma unroll
      for (int c = 0; c < kLaneColumns; ++c) {
        rows_[r][c] = fmaf(k[first_row() + r], delta[c], __fmul_rn(decay, rows_[r][c]));
      }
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
    asm volatile("ld.global.v4.f32 {%0, %1, %2, %3}, [%4];"
                 : "=f"(x[0]), "=f"(x[1]), "=f"(x[2]), "=f"(x[3])
                 : "l"(address)
                 : "memory");
    return x;
  }

  int64_t first_;
  Columns rows_[kWarpRows];
};

// A head's part of `records`.
struct Records {
  struct alignas(8) Header {
    float first_position, count;
  };
  struct Draft {
    float k[kWidth], delta[kWidth];
  };

  Header header;
  float decays[kWidth - 2];
  Draft drafts[kMaxDrafts];  // Only `max_drafts` of them exist.

  __device__ static Records* of(const Layer& layer, int64_t slot, int head) {
    const int64_t row = (slot * layer.value_heads + head) * layer.record_rows();
    return reinterpret_cast<Records*>(layer.records + row * kWidth);
  }
};

// The drafts before `position`. It is within the records whatever the header holds.
__device__ inline int accepted_drafts(const Layer& layer, Records::Header header, int position) {
  const float passed = fminf(position - header.first_position, header.count);
  return position > 0 && passed >= 1 ? static_cast<int>(fminf(passed, layer.max_drafts)) : 0;
}

// Accepted drafts in shared memory. A barrier comes between `fetch` and `apply`.
struct alignas(kChunkBytes) Replay {
  float rows[kMaxDrafts][2][kWidth];
  float decays[kMaxDrafts];

  __device__ void fetch(const Records& records, int count) {
    constexpr int kVectors = sizeof(Records::Draft) / sizeof(Columns);  // Of a draft.
    const auto* source = reinterpret_cast<const float*>(records.drafts);
    if (threadIdx.x < count) decays[threadIdx.x] = records.decays[threadIdx.x];
    for (int i = threadIdx.x; i < count * kVectors; i += kHeadThreads) {
      store(&rows[0][0][0] + i * kLaneColumns, load<Columns>(source + i * kLaneColumns));
    }
  }

  __device__ void apply(HeadState& state, int count) const {
#pragma unroll 1
    for (int i = 0; i < count; ++i) {
      state.update(decays[i], rows[i][0], load<Columns>(rows[i][1] + HeadState::column()));
    }
  }
};

}  // namespace thor_trt::gated_delta_net
