// Block-sparse attention on mma.sync. A block takes 64 queries, 16 per warp.
//
// E4M3 weights and V are widened to FP16 in registers, which is exact. K's next block loads during
// the product with V, and V's during the product with K.
#include "device/attention/key_runs.cuh"
#include "device/base/mma.cuh"

namespace thor_trt {
namespace {

constexpr int kThreads = kTileTokens / 16 * kWarp;
constexpr int kTilesPerBlock = kKeyBlock / kTileTokens;
constexpr int kStepChunks = 2;  // Of each row, per load_matrices.

template <Format kFormat>
struct Shared {
  uint8_t q[Tiles<kFormat>::kBytes];
  uint8_t k[kTilesPerBlock * Tiles<kFormat>::kBytes];
  uint8_t v[kTilesPerBlock * Tiles<kFormat>::kBytes];
  KeyRuns::Queue runs[kThreads / kWarp];  // For VSA. Each warp works the same steps out.
};

// Starts to copy runs of 16 tokens. `run(i)` gives the i-th one's index, counted through the heads.
template <Format kFormat, int kBytes, class Run>
__device__ void start_copy(uint8_t (&target)[kBytes], const HeadTiles& source, Run run) {
  constexpr int kRunBytes = Tiles<kFormat>::kBytes / kRunsPerTile;
#pragma unroll
  for (int i = 0; i < kBytes; i += kThreads * kChunkBytes) {
    const uint8_t* tokens = source.data + uint64_t{run(i / kRunBytes)} * kRunBytes;
    copy_chunk_async(target + i + threadIdx.x * kChunkBytes,
                     tokens + i % kRunBytes + threadIdx.x * kChunkBytes);
  }
  commit_copies();
}

// sums[0:8] += a @ b.T, for 16 rows of 32 bytes each as load_matrices gives them.
template <Format kFormat>
__device__ void multiply(float* sums, const Words<4>& a, const Words<4>& b) {
  if constexpr (kFormat == Format::kBf16) {
    mma_16x8x16<true>(sums, a, b[0], b[2]);
    mma_16x8x16<true>(sums + 4, a, b[1], b[3]);
  } else {
    const auto low = [](uint32_t word) { return e4m3_pair_to_half(word); };
    const auto high = [](uint32_t word) { return e4m3_pair_to_half(word >> 16); };
#pragma unroll
    for (int i = 0; i < 4; i += 2) {
      const Words<4> wide{low(a[i]), low(a[i + 1]), high(a[i]), high(a[i + 1])};
      mma_16x8x16<false>(sums, wide, low(b[i]), high(b[i]));
      mma_16x8x16<false>(sums + 4, wide, low(b[i + 1]), high(b[i + 1]));
    }
  }
}

// The same in INT8.
template <Format kFormat>
__device__ void multiply(uint32_t* sums, const Words<4>& a, const Words<4>& b) {
  mma_16x8x32(sums, a, b[0], b[2]);
  mma_16x8x32(sums + 4, a, b[1], b[3]);
}

template <Format kFormat>
__device__ void score(const Shared<kFormat>& shared, Scores<kFormat>& scores) {
  using Layout = Tiles<kFormat>;
  const int row = threadIdx.x % 16, half = threadIdx.x / 16 % 2, warp = threadIdx.x / kWarp;
#pragma unroll
  for (int chunk = 0; chunk < Layout::kTokenBytes / kChunkBytes; chunk += kStepChunks) {
    const Words<4> q =
        load_matrices(shared.q + Layout::token_offset(16 * warp + row, chunk + half));
#pragma unroll
    for (int key = 0; key < kKeyBlock; key += 16) {
      multiply<kFormat>(scores + key / 2, q,
                        load_matrices(shared.k + Layout::token_offset(key + row, chunk + half)));
    }
  }
}

template <Format kFormat>
__device__ void add_values(const Shared<kFormat>& shared, const Weights<kFormat>& weights,
                           Outputs& sums) {
  using Layout = Tiles<kFormat>;
  constexpr int kSlotChunks = Layout::kSlotBytes / kChunkBytes;
  const int row = threadIdx.x % 16, half = threadIdx.x / 16 % 2;
#pragma unroll
  for (int chunk = 0; chunk < kTilesPerBlock * kSlotChunks; chunk += kStepChunks) {
    const uint8_t* tile = shared.v + chunk / kSlotChunks * Layout::kBytes;
    const uint32_t* w = weights + 2 * chunk;
#pragma unroll
    for (int slot = 0; slot < kHeadWidth; slot += 16) {
      multiply<kFormat>(
          sums + slot / 2, {w[0], w[1], w[2], w[3]},
          load_matrices(tile + Layout::slot_offset(slot + row, chunk % kSlotChunks + half)));
    }
  }
}

template <Format kFormat, bool kVsa>
__global__ __launch_bounds__(kThreads) void attend_portable_kernel(
    const __grid_constant__ Attention attention) {
  auto& shared = *dynamic_shared<Shared<kFormat>>();
  const Schedule<kVsa> schedule(attention);
  const int head = blockIdx.y, first_query = blockIdx.x * kTileTokens;
  const int kept = schedule.kept();
  auto next_step = [&] {
    if constexpr (kVsa) {
      return [runs = KeyRuns(attention, shared.runs[threadIdx.x / kWarp], head, first_query,
                             kept)]() mutable { return runs.next(); };
    } else {
      return [&, index = 0]() mutable { return schedule.step(head, first_query, kept, index++); };
    }
  }();

  auto step = next_step();
  const uint32_t query_run =
      head * (attention.q.padded_tokens / kRunTokens) + first_query / kRunTokens;
  start_copy<kFormat>(shared.q, attention.q, [&](int i) { return query_run + i; });
  start_copy<kFormat>(shared.k, attention.k, [&](int i) { return step.run(i); });
  const int own_query = first_query + threadIdx.x / kWarp * 16;
  using Score = LateScore<kFormat, kVsa>;
  RunningSoftmax<kFormat, Score> softmax(schedule.template query_scales<kFormat>(head, own_query));
  Outputs sums = {};
  float unit = step.value_scale;  // Of `sums`.

  for (bool last = false; !last;) {
    last = step.last;
    const auto next = last ? step : next_step();
    wait_for_copies<0>();
    __syncthreads();
    start_copy<kFormat>(shared.v, attention.v, [&](int i) { return step.run(i); });
    Scores<kFormat> scores = {};
    score(shared, scores);
    const auto keys = step.keys(attention.k);
    const TileScales key_scales = keys.template share_scale<Score>(scores);
    const Floats<2> decay = softmax.raise_references(scores, keys.valid, key_scales);
    Weights<kFormat> weights;
    softmax.weigh(scores, weights);
    const float ratio = unit / step.value_scale;
#pragma unroll
    for (int j = 0; j < kOutputCount; ++j) sums[j] *= decay[row_of(j)] * ratio;
    unit = step.value_scale;

    wait_for_copies<0>();
    __syncthreads();
    if (!last) start_copy<kFormat>(shared.k, attention.k, [&](int i) { return next.run(i); });
    add_values(shared, weights, sums);
    step = next;
  }
  const Floats<2> factors = softmax.normalisers(unit);
  if (kFormat == Format::kE4m3 && !kVsa && !attention.out) {
    schedule.template write_nvfp4<Fp4Rounding::kSoftware>(sums, factors, head, own_query);
  } else {
    schedule.write(sums, factors, head, own_query);
  }
}

}  // namespace

void attend_portable(const Attention& attention, const Gpu&, Stream stream) {
  const dim3 grid(ceil_div(attention.queries, kTileTokens),
                  attention.layout.batch * attention.layout.heads);
  for_mode(attention, [&](auto format, auto vsa) {
    constexpr Format kFormat = decltype(format)::value;
    launch_kernel(attend_portable_kernel<kFormat, decltype(vsa)::value>, grid, kThreads,
                  sizeof(Shared<kFormat>), stream, attention);
  });
}

}  // namespace thor_trt
