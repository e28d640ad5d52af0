// Q, and K less its typical key, in INT8: a scale for each query, and for each tile of keys.
//
// A block keeps one tile of one head in its registers. Pads become zeros, so they set no scale.
#include "device/base/rows.cuh"
#include "device/packing/int8_heads.cuh"
#include "ops/vsa_attention/vsa_attention.h"

namespace thor_trt::vsa_attention {
namespace {

constexpr int kThreads = 128, kDown = kThreads / kLanesPerHead, kOwnTokens = kTileTokens / kDown;

template <int kOperand>
__global__ __launch_bounds__(kThreads) void round_tiles_kernel(
    const __grid_constant__ Summary summary, const HeadTiles tiles) {
  using Layout = Tiles<Format::kE4m3>;
  using Source = Tiles<Format::kBf16>;
  const int head = blockIdx.y, part = threadIdx.x % kLanesPerHead;
  const int size = summary.grid.tile(blockIdx.x).size();
  const auto slot = [](int i) -> int { return threadIdx.x / kLanesPerHead + i * kDown; };
  const uint8_t* source = summary.tiled[kOperand] +
                          (int64_t{head} * gridDim.x + blockIdx.x) * Source::kBytes +
                          part * kLaneChannels * Source::kElementBytes;
  Words<kLaneChannels / 2> words[kOwnTokens];
#pragma unroll
  for (int i = 0; i < kOwnTokens; ++i)
    words[i] = load<Words<kLaneChannels / 2>>(source + slot(i) * Source::kTokenBytes);
  LaneChannels typical{};
  if (kOperand == kKey)
    typical = load<LaneChannels>(summary.typical_key + head * kHeadWidth + part * kLaneChannels);

  LaneChannels x[kOwnTokens];
  float largest[kOwnTokens];
#pragma unroll
  for (int i = 0; i < kOwnTokens; ++i) {
    x[i] = unpack_bf16(words[i]);
#pragma unroll
    for (int c = 0; c < kLaneChannels; ++c) x[i][c] = slot(i) < size ? x[i][c] - typical[c] : 0;
    mix_channels(x[i]);
    largest[i] = largest_magnitude<kLaneChannels>(x[i].items);
  }

  const int first = blockIdx.x * kTileTokens;
  const int64_t token = int64_t{head} * tiles.padded_tokens + first;
  float of_tile = 0;
  if constexpr (kOperand == kKey) {
    __shared__ alignas(float) uint8_t partials[BlockReducer::kBytes];
    of_tile = BlockReducer(partials).max(largest_magnitude<kOwnTokens>(largest));
    if (threadIdx.x == 0) tiles.scales[token / kTileTokens] = Int8Rounding(of_tile).scale();
  }
#pragma unroll
  for (int i = 0; i < kOwnTokens; ++i) {
    const Int8Rounding rounding(kOperand == kKey ? of_tile : largest_in_head(largest[i]));
    store(Layout::at(tiles, head, first) + Layout::token_offset(slot(i), part),
          rounding.pack(x[i]));
    if (kOperand != kKey && part == 0) tiles.scales[token + slot(i)] = rounding.scale();
  }
}

}  // namespace

void round_tiles(const Summary& summary, const HeadTiles& q, const HeadTiles& k, Stream stream) {
  const dim3 grid(summary.grid.tiles(), summary.layout.batch * summary.layout.heads);
  launch_kernel(round_tiles_kernel<0>, grid, kThreads, 0, stream, summary, q);
  launch_kernel(round_tiles_kernel<kKey>, grid, kThreads, 0, stream, summary, k);
}

}  // namespace thor_trt::vsa_attention
