// y = softmax(Q K^T / 16) V * sigmoid(gate), causal, with K and V already in the caches.
//
// A key head's rows are its group's heads of the first token, then of the second, and so on. A
// block takes 64 of them, 16 a warp. It is fast because the group shares every key that is fetched,
// and so few tokens to a block leave little under the causal mask. If that makes too few blocks,
// the context is split among more, as in decode.
#include "ops/gated_attention/attend.cuh"

namespace thor_trt::gated_attention {
namespace {

static_assert(kBlockRows == kWarps * kTileEdge);
static_assert(kBlockRows * kRowBytes <= sizeof(Stage));

template <bool kSplit>
__global__ void __launch_bounds__(kThreads, 2)
    attend_in_rows_kernel(const __grid_constant__ Layer layer, const Splits splits) {
  Stage* const stages = dynamic_shared<Stage>();
  const int key_head = blockIdx.x % layer.key_heads, sequence = blockIdx.y, group = layer.group();
  // The last rows see the most keys, so they go first.
  const int block_row = (gridDim.x - 1 - blockIdx.x) / layer.key_heads * kBlockRows;
  const int warp_row = threadIdx.x / kWarp * kTileEdge, first_row = block_row + warp_row;
  const Span span(layer, sequence);
  const int end = span.start + min(span.length, (block_row + kBlockRows - 1) / group + 1);
  int first_step = 0, steps = block_row / group < span.length ? ceil_div(end, kStepKeys) : 0;
  const Shares shares(span, splits, kFewestSplitSteps);
  const bool is_split = kSplit && (shares.used > 1 || blockIdx.z > 0);
  if (is_split) {
    if (blockIdx.z >= shares.used || !steps) return;
    first_step = blockIdx.z * shares.steps_each;
    // The last split also takes the new tokens.
    steps = blockIdx.z + 1 < shares.used ? shares.steps_each : steps - first_step;
  }
  const int64_t cache = cache_offset(layer, span.slot, key_head);
  if (steps) fetch_step(stages[0], layer, cache, first_step, end);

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
    last_key[half] = span.start - first_step * kStepKeys + (first_row + sum_row(2 * half)) / group;
  }
  for (int step = 0; step < steps; ++step) {
    wait_for_copies<0>();
    __syncthreads();
    if (step + 1 < steps)
      fetch_step(stages[(step + 1) % 2], layer, cache, first_step + step + 1, end);
    attender.step(stages[step % 2], 0, last_key);
    last_key[0] -= kStepKeys;
    last_key[1] -= kStepKeys;
  }

#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int row = first_row + sum_row(2 * half);
    const int token = row / group, head = key_head * group + row % group;
    const float total = attender.total(half), factor = 1 / total;
    if (token >= layer.tokens) continue;
    const int64_t head_row = (int64_t{sequence} * layer.tokens + token) * layer.heads + head;
    if (is_split) {
      attender.store_partial(splits.partials[head_row * splits.count + blockIdx.z], half, 0, total);
      continue;
    }
    const uint16_t* gate = x_head(layer, sequence, token, layer.heads + head) + sum_column(0);
    uint16_t* y = layer.y + sum_column(0) + head_row * kWidth;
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

// A warp merges one head of one token, eight columns a lane.
__global__ void __launch_bounds__(kThreads)
    merge_rows_kernel(const Layer layer, const Splits splits) {
  constexpr int kColumns = kWidth / kWarp;
  const int row = blockIdx.x * kWarps + threadIdx.x / kWarp, sequence = blockIdx.y;
  const int token = row / layer.heads, column = lane_index() * kColumns;
  if (token >= layer.tokens) return;
  const int64_t head_row = int64_t{sequence} * layer.tokens * layer.heads + row;
  const Partial* partials = splits.partials + head_row * splits.count;
  const Span span(layer, sequence);
  const Shares shares(span, splits, kFewestSplitSteps);
  if (shares.used <= 1) return;
  const int used = token < span.length ? shares.used : 0;
  const auto gate =
      load<Words<4>>(x_head(layer, sequence, token, layer.heads + row % layer.heads) + column);

  float peak = -INFINITY, total = 0;
  for (int i = lane_index(); i < used; i += kWarp) peak = fmaxf(peak, partials[i].peak);
#pragma unroll
  for (int step = 1; step < kWarp; step *= 2)
    peak = fmaxf(peak, __shfl_xor_sync(kAllLanes, peak, step));
  Floats<kColumns> sums{};
#pragma unroll 8
  for (int i = 0; i < used; ++i) {
    const auto part = load<Floats<kColumns>>(partials[i].sums + column);
    const float weight = fast_exp2(partials[i].peak - peak);
    total += weight * partials[i].total;
#pragma unroll
    for (int c = 0; c < kColumns; ++c) sums[c] += weight * part[c];
  }

  const float factor = 1 / total;
  const auto gates = unpack_bf16(gate);
#pragma unroll
  for (int c = 0; c < kColumns; ++c) sums[c] = used ? sums[c] * factor * logistic(gates[c]) : 0;
  store(layer.y + head_row * kWidth + column, pack_bf16<kColumns>(&sums[0]));
}

}  // namespace

void attend_in_rows(const Layer& layer, const Splits& splits, const Gpu&, Stream stream) {
  launch_kernel(splits.count > 1 ? attend_in_rows_kernel<true> : attend_in_rows_kernel<false>,
                dim3(layer.row_blocks(kBlockRows), layer.batch, splits.count), kThreads,
                kSharedBytes, stream, layer, splits);
}

// Not launched early: its blocks would crowd onto the few SMs that attention leaves free.
void merge_rows(const Layer& layer, const Splits& splits, const Gpu&, Stream stream) {
  const dim3 grid(ceil_div(layer.tokens * layer.heads, kWarps), layer.batch);
  launch_kernel(merge_rows_kernel, grid, kThreads, 0, stream, layer, splits);
}

}  // namespace thor_trt::gated_attention
