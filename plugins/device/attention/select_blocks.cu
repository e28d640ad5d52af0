// For each query block, the key blocks whose means have the largest product with its own.
//
// A block scores eight query blocks of one head, one slice of a key block per thread; then each
// warp chooses for one of them.
#include "device/attention/attention_tiles.cuh"
#include "device/base/top_k.cuh"

namespace thor_trt {
namespace {

constexpr int kQueryBlocks = 8, kThreads = kQueryBlocks * kWarp, kQuads = kHeadWidth / 4;

__global__ __launch_bounds__(kThreads, 3) void select_blocks_kernel(const PackQueriesAndKeys packed,
                                                                    const BlockChoice choice) {
  extern __shared__ uint32_t ranks[];  // [kQueryBlocks, key blocks]
  __shared__ float4 queries[kQueryBlocks][kQuads];
  const int lane = threadIdx.x % kWarp, warp = threadIdx.x / kWarp;
  const int key_blocks = packed.key.tiles.padded_tokens / kKeyBlock;
  const int query_blocks = ceil_div(packed.query.rows.tokens, choice.queries);
  const int query_block = blockIdx.x * kQueryBlocks + warp, kept = kept_count(choice, key_blocks);
  const int64_t head = blockIdx.y;

  if (kept < key_blocks) {
    // Sums serve as well as means here: they scale a whole row of scores alike.
    const int slices = packed.slices, parts = choice.queries / kKeyBlock * slices;
    const int query_slices = packed.query.tiles.padded_tokens / kKeyBlock * slices;
    const int key_slices = key_blocks * slices;
    const int64_t first =
        (head * kQuads + lane) * query_slices + min(query_block, query_blocks - 1) * parts;
    float4 sum{};
#pragma unroll 4
    for (int part = 0; part < parts; ++part) {
      const auto q = load<float4>(packed.query.sums + 4 * (first + part));
      sum = {sum.x + q.x, sum.y + q.y, sum.z + q.z, sum.w + q.w};
    }
    queries[warp][lane] = sum;
    __syncthreads();
    for (int slice = threadIdx.x; slice < key_slices; slice += kThreads) {
      float scores[kQueryBlocks] = {};
#pragma unroll 4
      for (int quad = 0; quad < kQuads; ++quad) {
        const auto k =
            load<float4>(packed.key.sums + 4 * ((head * kQuads + quad) * key_slices + slice));
#pragma unroll
        for (int i = 0; i < kQueryBlocks; ++i) {
          const float4 q = queries[i][quad];
          scores[i] = fmaf(q.x, k.x, fmaf(q.y, k.y, fmaf(q.z, k.z, fmaf(q.w, k.w, scores[i]))));
        }
      }
      const uint32_t block_lanes = ((1u << slices) - 1) << (lane & -slices);
      for (int step = 1; step < slices; step *= 2) {
#pragma unroll
        for (float& score : scores) score += __shfl_xor_sync(block_lanes, score, step);
      }
      if (slice % slices) continue;
      const int block = slice / slices;
      const float weight = 1.0f / min(kKeyBlock, packed.key.rows.tokens - block * kKeyBlock);
#pragma unroll
      for (int i = 0; i < kQueryBlocks; ++i)
        ranks[i * key_blocks + block] = score_rank(scores[i] * weight);
    }
    __syncthreads();
  }

  if (query_block >= query_blocks) return;
  write_block_choice(ranks + warp * key_blocks, key_blocks, kept,
                     choice.blocks + (head * query_blocks + query_block) * key_blocks);
}

}  // namespace

void select_blocks(const PackQueriesAndKeys& packed, const BlockChoice& choice, Stream stream) {
  const dim3 grid(ceil_div(packed.query.rows.tokens, choice.queries * kQueryBlocks),
                  packed.layout.batch * packed.layout.heads);
  const int shared_bytes =
      kQueryBlocks * packed.key.tiles.padded_tokens / kKeyBlock * sizeof(uint32_t);
  launch_kernel(select_blocks_kernel, grid, kThreads, shared_bytes, stream, packed, choice);
}

}  // namespace thor_trt
