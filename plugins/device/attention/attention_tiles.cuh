// The 64-token tiles in which the attention cores find Q, K and V. A tile in global memory is
// already the image that tensor cores read, so one linear copy loads it.
#pragma once

#include "device/attention/attention.h"
#include "device/base/numbers.cuh"

namespace thor_trt {

constexpr int kRunTokens = 16, kRunsPerTile = kTileTokens / kRunTokens;
constexpr int kRunsPerStep = kKeyBlock / kRunTokens;

template <Format kFormat>
struct Tiles {
  static constexpr int kElementBytes = element_bits(kFormat) / 8;
  static constexpr int kBytes = kTileTokens * kHeadWidth * kElementBytes;

  // Q and K: groups of eight tokens, each in pieces of 128 bytes per token. Tiles stack seamlessly.
  static constexpr int kTokenBytes = kHeadWidth * kElementBytes;
  static constexpr int kGroupBytes = 8 * kTokenBytes;
  __device__ static uint32_t token_offset(uint32_t token, uint32_t chunk) {
    return token / 8 * kGroupBytes + chunk / 8 * 1024 + token % 8 * 128 +
           (chunk % 8 ^ token % 8) * kChunkBytes;
  }

  // V: transposed and not swizzled, so that it too can be cut between runs of 16 tokens. Each chunk
  // of tokens has all its slots in a row.
  static constexpr int kSlotBytes = kTileTokens * kElementBytes;
  static constexpr int kChunkPitch = kHeadWidth * kChunkBytes;
  __device__ static uint32_t slot_offset(uint32_t slot, uint32_t chunk) {
    return chunk * kChunkPitch + slot * kChunkBytes;
  }

  // `head` counts through the batch.
  __device__ static uint8_t* at(const HeadTiles& tiles, int head, int token) {
    return tiles.data + (int64_t{head} * tiles.padded_tokens + token) * kTokenBytes;
  }
};

// V's channels are ordered so that each thread's sums are runs of eight, one store each.
__device__ inline int channel_slot(int channel) {
  return channel / 32 * 32 + channel % 8 / 2 * 8 + channel / 8 % 4 * 2 + channel % 2;
}

// In E4M3, each 16 of V's tokens are ordered as a thread holds their scores, so the softmax
// weights need no shuffle.
constexpr int token_at_position(int position) {
  return position / 4 * 2 + position % 4 / 2 * 8 + position % 2;
}

// Which of a block's keys share its `scale`-th scale: those of one tile whose scores the same
// thread holds, so that the softmax needs only two scales in a step.
constexpr int key_with_scale(uint32_t scale, uint32_t member) {
  return scale % 2 * kTileTokens + member / 2 * 8 + scale / 2 * 2 + member % 2;
}

__device__ inline int kept_count(const BlockChoice& choice, int key_blocks) {
  const int kept = choice.kept ? *choice.kept : 0;
  return kept <= 0 ? key_blocks : min(kept, key_blocks);
}

constexpr float kSmallestHeadBound = 0x1p-30f;  // Keeps the ratio of two scales finite.

// V's scale is the next power of 16. E4M3 has the range to spare, and most blocks of a head then
// have the same scale, so the sums seldom change their unit.
__device__ inline float value_scale_for(float bound) {
  constexpr uint32_t kOctave = 1 << 23;  // Added to the exponent's bias, it makes a multiple of 4.
  const float least = max_or_nan(bound, kSmallestHeadBound) * (1 / kE4m3Max);
  const uint32_t below = ((__float_as_uint(least) + kOctave) & -(4 * kOctave)) - kOctave;
  return least < INFINITY ? 16 * __uint_as_float(below) : least;
}

}  // namespace thor_trt
