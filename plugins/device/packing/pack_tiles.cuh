// Writes Q, K or V as the attention cores' tiles. A source is called like Bf16Heads.
#pragma once

#include "device/attention/attention_tiles.cuh"
#include "device/base/rows.cuh"
#include "device/packing/head_rows.cuh"

namespace thor_trt {

constexpr int kPackThreads = 128;  // For 128 tokens of one head.

inline dim3 pack_grid(const HeadLayout& layout, const HeadTiles& tiles) {
  return dim3(layout.heads, tiles.padded_tokens / kKeyBlock, layout.batch);
}

// Q or K, in BF16.
template <class Source>
__global__ __launch_bounds__(kPackThreads) void pack_tokens_kernel(const Source source,
                                                                   const HeadTiles tiles) {
  using Layout = Tiles<Format::kBf16>;
  constexpr int kAcross = kHeadWidth / 8, kDown = kPackThreads / kAcross;
  const int batch_head = blockIdx.z * gridDim.x + blockIdx.x, chunk = threadIdx.x % kAcross;
  const int first = blockIdx.y * kKeyBlock + threadIdx.x / kAcross;
  EightChannels chunks[kKeyBlock / kDown];
#pragma unroll
  for (int i = 0; i < kKeyBlock / kDown; ++i)
    chunks[i] = source(blockIdx.z, blockIdx.x, first + i * kDown, 8 * chunk);

  uint8_t* target = Layout::at(tiles, batch_head, 0);
#pragma unroll
  for (int i = 0; i < kKeyBlock / kDown; ++i)
    store(target + Layout::token_offset(first + i * kDown, chunk), chunks[i]);
}

// V, transposed. A thread holds 16 tokens of 8 channels, which are whole chunks both as read and as
// written, so the transpose happens in registers.
template <Format kFormat, class Source>
__global__ __launch_bounds__(kPackThreads) void pack_values_kernel(const Source source,
                                                                   const HeadTiles tiles,
                                                                   ValueScales scales) {
  using Layout = Tiles<kFormat>;
  constexpr int kTokens = 16, kDown = kKeyBlock / kTokens;
  const int batch_head = blockIdx.z * gridDim.x + blockIdx.x;
  const int first_token = blockIdx.y * kKeyBlock + threadIdx.x % kDown * kTokens;
  const int first_channel = threadIdx.x / kDown * 8;
  EightChannels patch[kTokens];
#pragma unroll
  for (int i = 0; i < kTokens; ++i)
    patch[i] = source(blockIdx.z, blockIdx.x, first_token + i, first_channel);

  float factor = 1;
  if (kFormat == Format::kE4m3 && scales == ValueScales::kFindForEachBlock) {
    __shared__ alignas(float) uint8_t partials[BlockReducer::kBytes];
    const float scale = value_scale_for(BlockReducer(partials).max(largest_magnitude(patch)));
    if (threadIdx.x == 0) tiles.scales[batch_head * gridDim.y + blockIdx.y] = scale;
    factor = reciprocal(scale);
  } else if (kFormat == Format::kE4m3) {
    factor = reciprocal(tiles.scales[batch_head]);
  }

  uint8_t* tile = Layout::at(tiles, batch_head, first_token / kTileTokens * kTileTokens);
  const int chunk = first_token % kTileTokens * Layout::kElementBytes / kChunkBytes;
#pragma unroll
  for (int c = 0; c < 8; ++c) {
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

}  // namespace thor_trt
