// A prefill's first pass: rms_norm(x) in BF16, and from it the shared expert's weight.
#include "device/base/rows.cuh"
#include "device/gemv/weight_strip.cuh"
#include "ops/fused_moe/fused_moe.h"

namespace thor_trt::fused_moe {
namespace {

constexpr int kThreads = 128, kPassColumns = kThreads * kChunkValues;

// Word j of a quad's lane i goes to word i of lane j.
__device__ Words<4> transpose_quad(Words<4> words) {
#pragma unroll
  for (int step = 1; step <= 2; step *= 2) {
    const bool upper = threadIdx.x & step;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      uint32_t &low = words[i * 2 / step], &high = words[i * 2 / step + step];
      const uint32_t other = __shfl_xor_sync(kAllLanes, upper ? low : high, step);
      low = upper ? other : low;
      high = upper ? high : other;
    }
  }
  return words;
}

// A block for each token. Its second reading of x comes from L1.
__global__ __launch_bounds__(kThreads) void moe_norm_kernel(const __grid_constant__ Moe moe,
                                                            const Sorted sorted) {
  __shared__ alignas(float) uint8_t scratch[BlockReducer::kBytes];
  BlockReducer reducer(scratch);
  const int columns = moe.x.columns, first = threadIdx.x * kChunkValues;
  const int64_t start = int64_t{2} * blockIdx.x * columns;
  const auto x_at = [&](int column) {
    return unpack_bf16(load<Words<4>>(moe.x.data + start + 2 * column));
  };
  wait_for_previous_kernel();
  for (int i = threadIdx.x; blockIdx.x == 0 && i < moe.router.rows; i += kThreads)
    sorted.counts[i].value = 0;

  float squares = 0;
#pragma unroll 2
  for (int column = first; column < columns; column += kPassColumns) {
    squares += sum_of_squares(x_at(column));
  }
  const float factor = rsqrtf(reducer.sums(squares, 0).x / columns + moe.norm.epsilon);

  float logit = 0;
#pragma unroll 2
  for (int pass = 0; pass < columns; pass += kPassColumns) {
    const bool valid = pass + first < columns;
    const int column = valid ? pass + first : 0;
    auto values = x_at(column);
    const auto gains = load<Floats<kChunkValues>>(moe.norm.weight + column);
    const auto router = unpack_bf16(load<Words<4>>(moe.shared_router + 2 * column));
#pragma unroll
    for (int i = 0; i < kChunkValues; ++i) values[i] = values[i] * factor * gains[i];
    const Words<4> words = pack_bf16<kChunkValues>(values.items);
    if (sorted.crossed) {
      const Words<4> moved = transpose_quad(crossed(words));
      if (valid) store(sorted.crossed + start + 2 * column, moved);
    }
    if (!valid) continue;
    store(sorted.normalised.data + start + 2 * column, words);
    const auto rounded = unpack_bf16(words);
#pragma unroll
    for (int i = 0; i < kChunkValues; ++i) logit = fmaf(rounded[i], router[i], logit);
  }
  logit = reducer.sums(logit, 0).x;
  if (threadIdx.x == 0) sorted.shared_weights[blockIdx.x] = sigmoid(logit);
}

}  // namespace

void normalise_tokens(const Moe& moe, const Sorted& sorted, const Gpu& gpu, Stream stream) {
  launch_early(moe_norm_kernel, int(moe.x.rows), kThreads, 0, gpu, stream, moe, sorted);
}

}  // namespace thor_trt::fused_moe
