// Transposes V into tiles, in E4M3 with a scale for each head and key block, or in BF16.
//
// A thread holds 16 tokens of 8 channels, which are whole chunks both as read and as written, so
// the transpose happens in registers.
#include "device/attention_tiles.cuh"
#include "device/rows.cuh"

namespace thor_trt {
namespace {

constexpr int kTokens = 16, kChannels = 8;  // Per thread.
constexpr int kThreads = kKeyBlock / kTokens * kHeadWidth / kChannels;

using Patch = Words<kChannels / 2>[kTokens];

__device__ float largest_in(const Patch& patch) {
  __nv_bfloat162 largest = __floats2bfloat162_rn(0, 0);
#pragma unroll
  for (const auto& token : patch) {
#pragma unroll
    for (uint32_t pair : token.items) {
      largest = __hmax2_nan(largest, __habs2(bit_cast<__nv_bfloat162>(pair)));
    }
  }
  return max_or_nan(__low2float(largest), __high2float(largest));
}

template <Format kFormat>
__global__ __launch_bounds__(kThreads) void pack_values_kernel(const HeadRows rows,
                                                               const HeadTiles tiles) {
  using Layout = Tiles<kFormat>;
  const int head = blockIdx.x, batch_head = blockIdx.z * gridDim.x + head;
  const int first_token = blockIdx.y * kKeyBlock + threadIdx.x % (kKeyBlock / kTokens) * kTokens;
  const int first_channel = threadIdx.x / (kKeyBlock / kTokens) * kChannels;
  const uint8_t* source = rows.data +
                          (int64_t{blockIdx.z} * rows.tokens + first_token) * rows.row_bytes +
                          2 * (head * kHeadWidth + first_channel);
  Patch patch = {};
#pragma unroll
  for (int i = 0; i < kTokens; ++i) {
    if (first_token + i < rows.tokens) patch[i] = load<Words<4>>(source + i * rows.row_bytes);
  }

  float scale = 1;
  if constexpr (kFormat == Format::kE4m3) {
    __shared__ alignas(float) uint8_t partials[BlockReducer::kBytes];
    const float bound = BlockReducer(partials).max(largest_in(patch));
    scale = max_or_nan(bound, kSmallestHeadBound) * (1 / kE4m3Max);
  }
  if (threadIdx.x == 0) tiles.scales[batch_head * gridDim.y + blockIdx.y] = scale;

  uint8_t* tile = Layout::at(tiles, batch_head, first_token / kTileTokens * kTileTokens);
  const int chunk = first_token % kTileTokens * Layout::kElementBytes / kChunkBytes;
  const float factor = reciprocal(scale);
#pragma unroll
  for (int c = 0; c < kChannels; ++c) {
    const int slot = channel_slot(first_channel + c);
    float column[kTokens];
#pragma unroll
    for (int i = 0; i < kTokens; ++i) {
      column[i] = unpack_bf16(patch[kFormat == Format::kE4m3 ? token_at_position(i) : i])[c];
    }
    if constexpr (kFormat == Format::kE4m3) {
      store(tile + Layout::slot_offset(slot, chunk), pack_e4m3<kTokens>(column, factor));
    } else {
      store(tile + Layout::slot_offset(slot, chunk), pack_bf16<8>(column));
      store(tile + Layout::slot_offset(slot, chunk + 1), pack_bf16<8>(column + 8));
    }
  }
}

}  // namespace

void pack_values(const HeadLayout& layout, const HeadRows& rows, const HeadTiles& tiles,
                 Stream stream) {
  const auto kernel = layout.format == Format::kE4m3 ? pack_values_kernel<Format::kE4m3>
                                                     : pack_values_kernel<Format::kBf16>;
  const dim3 grid(layout.heads, tiles.padded_tokens / kKeyBlock, layout.batch);
  launch_kernel(kernel, grid, kThreads, 0, stream, rows, tiles);
}

}  // namespace thor_trt
