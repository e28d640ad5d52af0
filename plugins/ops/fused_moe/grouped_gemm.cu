// A prefill's experts as two grouped GEMMs, on any GPU.
//
// A block takes one tile of an expert's tokens and 256 of its weight rows. Experts have few tokens
// each, so the weights stream from memory once and the MMA work follows the tile's true size.
#include <algorithm>

#include "device/gemv/token_tile.cuh"
#include "ops/fused_moe/fused_moe.h"

namespace thor_trt::fused_moe {
namespace {

static_assert(kTileTokens == TokenTile::kTokens);
constexpr int kGatedColumns = TokenTile::kWarps * kStripRows, kPlainColumns = 2 * kGatedColumns;

// Where a warp's first strip starts among its block's columns. A plain product's second strip is
// one span on, and so shares its block scales' sectors.
template <bool kGated>
__device__ int first_strip() {
  const int warp = threadIdx.x / kWarp;
  return strip_start(kGated ? warp : warp / 4 * 8 + warp % 4);
}

// Gate and up with their activation if `kGated`, and otherwise down.
template <bool kGated>
__global__ __launch_bounds__(TokenTile::kThreads, 1) void moe_grouped_gemm_kernel(
    const __grid_constant__ Moe moe, const __grid_constant__ Sorted sorted) {
  constexpr int kColumns = kGated ? kGatedColumns : kPlainColumns;
  __shared__ const uint8_t* sources[kTileTokens];
  __shared__ uint8_t* targets[kTileTokens];
  if (blockIdx.y >= shared_tiles(moe.x.rows) + *sorted.routed_tiles) return;
  const Tile tile = sorted.tiles[blockIdx.y];
  const bool is_shared = tile.expert == kSharedExpert;
  const Experts& experts = is_shared ? moe.shared : moe.routed;
  const Projection& projection = kGated ? experts.gate_up : experts.down;
  const int outputs = kGated ? experts.width() : moe.x.columns, corner = blockIdx.x * kColumns;
  if (corner >= outputs) return;

  if (threadIdx.x < kTileTokens) {
    const int row = tile.first_row + min(static_cast<int>(threadIdx.x), tile.rows - 1);
    const int token = is_shared ? row : sorted.tokens[row];
    uint8_t* hidden = experts.hidden + int64_t{2} * row * experts.width();
    uint8_t* output =
        (is_shared ? sorted.shared_outputs : sorted.outputs) + row * moe.x.row_bytes();
    sources[threadIdx.x] = kGated ? sorted.normalised.data + token * moe.x.row_bytes() : hidden;
    targets[threadIdx.x] = kGated ? hidden : output;
  }
  __syncthreads();

  // Strips past `outputs` multiply some other rows, and are not stored.
  const int first =
      max(tile.expert, 0) * (kGated ? 2 : 1) * outputs + corner + first_strip<kGated>();
  const int second = first + (kGated ? outputs : kStripSpan);
  const Strip strips[] = {{projection.weight, first}, {projection.weight, second}};
  const auto fill = [&](void* target, int token, int column, bool valid) {
    valid &= token < tile.rows;
    copy_chunk_async(target, sources[token] + (valid ? 2 * column : 0), valid);
  };
  TokenTile product;
  with_format(projection.weight.format, [&](auto format) {
    constexpr Format kFormat = decltype(format)::value;
    const int depth = projection.weight.columns, used = ceil_div(tile.rows, kMmaTokens);
    if (used <= 2) return product.multiply<kFormat, 2>(strips, depth, fill);
    if (kFormat == Format::kNvfp4 && used <= 6) {
      return product.multiply<kFormat, 6>(strips, depth, fill);
    }
    product.multiply<kFormat, TokenTile::kTiles>(strips, depth, fill);
  });

  const int rows[] = {strip_row(row_of_sum(0)), strip_row(row_of_sum(2))};
  const RowScale scales[2][2] = {{{projection, first + rows[0]}, {projection, second + rows[0]}},
                                 {{projection, first + rows[1]}, {projection, second + rows[1]}}};
  __syncthreads();
  product.for_each_sum([&](int token, int half, float first_sum, float second_sum) {
    const float a = scales[half][0](first_sum), b = scales[half][1](second_sum);
    auto* result = &product.result<__nv_bfloat16>(token, first_strip<kGated>() + rows[half]);
    result[0] = __float2bfloat16(kGated ? activate(Activation::kSilu, a) * b : a);
    if (!kGated) result[kStripSpan] = __float2bfloat16(b);
  });
  __syncthreads();
  constexpr int kChunks = kColumns / kChunkValues;
  const int chunk = threadIdx.x % kChunks, column = corner + chunk * kChunkValues;
  for (int token = threadIdx.x / kChunks; token < tile.rows && column < outputs;
       token += TokenTile::kThreads / kChunks) {
    store(targets[token] + 2 * column, product.result<Words<4>>(token, chunk));
  }
}

}  // namespace

void run_experts(const Moe& moe, const Sorted& sorted, Stream stream) {
  const int tiles = sorted.layout == Layout::kAligned
                        ? shared_tiles(moe.x.rows)
                        : most_tiles(moe.x.rows, moe.top_k, moe.router.rows);
  const int widest = std::max(moe.routed.width(), moe.shared.width());
  launch_kernel(moe_grouped_gemm_kernel<true>, dim3(ceil_div(widest, kGatedColumns), tiles),
                TokenTile::kThreads, TokenTile::kSharedBytes, stream, moe, sorted);
  launch_kernel(moe_grouped_gemm_kernel<false>, dim3(ceil_div(moe.x.columns, kPlainColumns), tiles),
                TokenTile::kThreads, TokenTile::kSharedBytes, stream, moe, sorted);
}

}  // namespace thor_trt::fused_moe
