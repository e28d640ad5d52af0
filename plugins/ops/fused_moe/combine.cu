// Adds up what a prefill's experts gave each token. The sum runs in the order of its choices.
#include "device/gemv/weight_strip.cuh"
#include "ops/fused_moe/fused_moe.h"

namespace thor_trt::fused_moe {
namespace {

constexpr int kThreads = 256;

// The outputs' columns are interleaved if grouped_sm90.cu wrote them.
template <bool kInterleaved>
__global__ void moe_combine_kernel(const __grid_constant__ Moe moe, const Sorted sorted) {
  constexpr int kLoadsAtOnce = 6;
  __shared__ const uint8_t* terms[1 + kMaxTopK];  // The shared expert's, then each choice's.
  __shared__ float weights[1 + kMaxTopK];
  const int token = blockIdx.x, row_bytes = moe.x.row_bytes();
  const int64_t start = int64_t{token} * row_bytes;
  wait_for_previous_kernel();
  if (const int term = threadIdx.x, pair = token * moe.top_k + term - 1; term <= moe.top_k) {
    terms[term] = term ? sorted.outputs + int64_t{sorted.rows[pair]} * row_bytes
                       : sorted.shared_outputs + start;
    weights[term] = term ? sorted.weights[pair] : sorted.shared_weights[token];
  }
  __syncthreads();

  for (int byte = threadIdx.x * kChunkBytes; byte < row_bytes; byte += kThreads * kChunkBytes) {
    // If interleaved, a chunk has two adjacent columns from each quarter of its run.
    constexpr int kRunBytes = 2 * kScaleTileRows, kQuarters = 4,
                  kQuarterBytes = kRunBytes / kQuarters;
    const int64_t first =
        start + (kInterleaved ? byte / kRunBytes * kRunBytes + byte % kRunBytes / kQuarters : byte);
    Words<4> x;
    if constexpr (kInterleaved) {
#pragma unroll
      for (int i = 0; i < kQuarters; ++i)
        x[i] = load<uint32_t>(moe.x.data + first + i * kQuarterBytes);
    } else {
      x = load<Words<4>>(moe.x.data + first);
    }

    Floats<kChunkValues> sum{};
    for (int term = 0; term <= moe.top_k; term += kLoadsAtOnce) {
      uint4 chunks[kLoadsAtOnce];
#pragma unroll
      for (int i = 0; i < kLoadsAtOnce; ++i) {
        if (term + i <= moe.top_k)
          chunks[i] = __ldcs(reinterpret_cast<const uint4*>(terms[term + i] + byte));
      }
#pragma unroll
      for (int i = 0; i < kLoadsAtOnce && term + i <= moe.top_k; ++i) {
        const auto values = unpack_bf16(bit_cast<Words<4>>(chunks[i]));
#pragma unroll
        for (int j = 0; j < kChunkValues; ++j) sum[j] = fmaf(values[j], weights[term + i], sum[j]);
      }
    }

    auto y = unpack_bf16(x);
#pragma unroll
    for (int j = 0; j < kChunkValues; ++j)
      y[j] += sum[kInterleaved ? j / 2 + j % 2 * kQuarters : j];
    const Words<4> words = pack_bf16<kChunkValues>(y.items);
    if constexpr (kInterleaved) {
#pragma unroll
      for (int i = 0; i < kQuarters; ++i) store(moe.y + first + i * kQuarterBytes, words[i]);
    } else {
      store(moe.y + first, words);
    }
  }
}

}  // namespace

void combine_experts(const Moe& moe, const Sorted& sorted, const Gpu& gpu, Stream stream) {
  const auto kernel =
      sorted.layout == Layout::kPadded ? moe_combine_kernel<true> : moe_combine_kernel<false>;
  launch_early(kernel, int(moe.x.rows), kThreads, 0, gpu, stream, moe, sorted);
}

}  // namespace thor_trt::fused_moe
