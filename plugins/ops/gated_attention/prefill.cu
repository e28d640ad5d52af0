// y = softmax(Q K^T / 16) V * sigmoid(gate), causal, with K and V already in the caches.
//
// A key head's rows are its group's heads of the first token, then of the second, and so on. A
// block takes 64 of them, 16 a warp. It is fast because the group shares every key that is fetched,
// and so few tokens to a block leave little under the causal mask.
#include "ops/gated_attention/attend.cuh"

namespace thor_trt::gated_attention {
namespace {

constexpr int kBlockRows = kWarps * kTileEdge;
static_assert(kBlockRows * kRowBytes <= sizeof(Stage));

__global__ void __launch_bounds__(kThreads, 2)
    attend_in_rows_kernel(const __grid_constant__ Layer layer) {
  Stage* const stages = dynamic_shared<Stage>();
  const int key_head = blockIdx.x % layer.key_heads, sequence = blockIdx.y, group = layer.group();
  // The last rows see the most keys, so they go first.
  const int block_row = (gridDim.x - 1 - blockIdx.x) / layer.key_heads * kBlockRows;
  const int warp_row = threadIdx.x / kWarp * kTileEdge, first_row = block_row + warp_row;
  const Span span(layer, sequence);
  const int end = span.start + min(span.length, (block_row + kBlockRows - 1) / group + 1);
  const int steps = block_row / group < span.length ? ceil_div(end, kStepKeys) : 0;
  const int64_t cache = cache_offset(layer, sequence, key_head);
  if (steps) fetch_step(stages[0], layer, cache, 0, end);

  {
    const Rotation rotation(layer, layer.query_gain);
    HeadRow rows[kTileEdge];
#pragma unroll
    for (int i = 0; i < kTileEdge; ++i) {
      const int token = (first_row + i) / group, head = key_head * group + (first_row + i) % group;
      if (token < span.length) rows[i] = HeadRow(x_head(layer, sequence, token, head));
    }
#pragma unroll
    for (int i = 0; i < kTileEdge; ++i) {
      rows[i].norm_and_rotate(rotation, span.start + (first_row + i) / group);
      rows[i].store_at(stages[1].rows[warp_row + i]);
    }
  }
  __syncwarp();
  Attender<kWidthTiles> attender(stages[1].rows[warp_row]);

  int last_key[2];
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    last_key[half] = span.start + (first_row + sum_row(2 * half)) / group;
  }
  for (int step = 0; step < steps; ++step) {
    wait_for_copies<0>();
    __syncthreads();
    if (step + 1 < steps) fetch_step(stages[(step + 1) % 2], layer, cache, step + 1, end);
    attender.step(stages[step % 2], 0, last_key);
    last_key[0] -= kStepKeys;
    last_key[1] -= kStepKeys;
  }

#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int row = first_row + sum_row(2 * half);
    const int token = row / group, head = key_head * group + row % group;
    const float factor = 1 / attender.total(half);
    if (token >= layer.tokens) continue;
    const uint16_t* gate = x_head(layer, sequence, token, layer.heads + head) + sum_column(0);
    uint16_t* y = layer.y + sum_column(0) +
                  ((int64_t{sequence} * layer.tokens + token) * layer.heads + head) * kWidth;
    Words<1> gates[2 * kWidthTiles];
#pragma unroll
    for (int i = 0; i < 2 * kWidthTiles; ++i) gates[i] = load<Words<1>>(gate + 8 * i);
#pragma unroll
    for (int i = 0; i < 2 * kWidthTiles; ++i) {
      const float* sums = &attender.sums[i / 2][i % 2 * 4 + 2 * half];
      const auto pair = unpack_bf16(gates[i]);
      const uint32_t gated =
          pack_bf16(sums[0] * factor * logistic(pair[0]), sums[1] * factor * logistic(pair[1]));
      store(y + 8 * i, token < span.length ? gated : 0);
    }
  }
}

}  // namespace

void attend_in_rows(const Layer& layer, Stream stream) {
  const int blocks = ceil_div(layer.tokens * layer.group(), kBlockRows) * layer.key_heads;
  launch_kernel(attend_in_rows_kernel, dim3(blocks, layer.batch), kThreads, kSharedBytes, stream,
                layer);
}

}  // namespace thor_trt::gated_attention
