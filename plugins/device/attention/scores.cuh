// The products of 16 queries with a step's 128 keys, as mma.sync and wgmma both lay them out over a
// warp: entry 4i + 2h + e is row lane / 4 + 8h, column 8i + 2 (lane % 4) + e.
#pragma once

#include "device/attention/attention_tiles.cuh"
#include "device/base/launch.cuh"

namespace thor_trt {

constexpr int kScoreCount = kKeyBlock / 2;  // Per thread.

// INT8 products are whole numbers, which tensor cores write to plain words.
template <Format kFormat>
using Scores = std::conditional_t<kFormat == Format::kE4m3, uint32_t, float>[kScoreCount];

constexpr int row_of(int entry) { return entry / 2 % 2; }
constexpr int key_of(int entry) { return entry / 4 * 8 + entry % 2; }  // In a row's first lane.
constexpr int tile_of(int entry) { return key_of(entry) / kTileTokens; }

// How many of each tile's keys are real, for a step's two tiles.
struct ValidKeys {
  uint32_t counts;

  ValidKeys() = default;
  constexpr ValidKeys(uint32_t first, uint32_t second) : counts(first | second << 16) {}

  __device__ bool all() const { return counts == ValidKeys(kTileTokens, kTileTokens).counts; }

  template <class T>
  __device__ void mask(T (&scores)[kScoreCount], T lowest) const {
    const int first = threadIdx.x % 4 * 2;
    const int limits[] = {static_cast<int>(counts & 0xffff) - first,
                          static_cast<int>(counts >> 16) - first};
#pragma unroll
    for (int i = 0; i < kScoreCount; ++i) {
      if (key_of(i) % kTileTokens >= limits[tile_of(i)]) scores[i] = lowest;
    }
  }
};

// Likewise for a step's eight runs, a byte each.
struct ValidRuns {
  Words<2> counts;

  __device__ bool all() const { return (counts[0] & counts[1]) == kRunTokens * 0x01010101u; }

  template <class T>
  __device__ void mask(T (&scores)[kScoreCount], T lowest) const {
#pragma unroll
    for (int i = 0; i < kScoreCount; ++i) {
      const int run = key_of(i) / kRunTokens;
      const int limit = (counts[run / 4] >> run % 4 * 8 & 0xff) - threadIdx.x % 4 * 2;
      if (key_of(i) % kRunTokens >= limit) scores[i] = lowest;
    }
  }
};

using TileScales = Floats<2>;  // Of a thread's scores in each half of a step.

// What the softmax needs to know about a step's keys. `share_scale` brings a thread's scores to two
// scales and to the type `Score`, and gives those scales. `Scales` is an array or a pointer.
template <class Scales>
struct BlockOfKeys {
  Scales scales;
  ValidKeys valid;

  template <class Score>
  __device__ TileScales share_scale(Scores<Format::kBf16>&) const {
    return {1, 1};
  }

  template <class Score>
  __device__ TileScales share_scale(Scores<Format::kE4m3>& scores) const {
#pragma unroll
    for (uint32_t& score : scores)
      score = bit_cast<uint32_t>(static_cast<Score>(bit_cast<int32_t>(score)));
    return scales[threadIdx.x % 4];
  }
};

// VSA's runs come from several tiles.
struct RunsOfKeys {
  Floats<kRunsPerStep> scales;
  ValidRuns valid;

  template <class Score>
  __device__ TileScales share_scale(Scores<Format::kBf16>&) const {
    return {1, 1};
  }

  template <class Score>
  __device__ TileScales share_scale(Scores<Format::kE4m3>& scores) const {
    static_assert(std::is_same_v<Score, float>);
#pragma unroll
    for (int i = 0; i < kScoreCount; ++i)
      scores[i] = __float_as_uint(bit_cast<int32_t>(scores[i]) * scales[key_of(i) / kRunTokens]);
    return {1, 1};
  }
};

// Whole numbers where that is possible: Hopper compares three of those at once, and their
// conversion then fills the gaps between the exponentials.
template <Format kFormat, bool kVsa>
using LateScore = std::conditional_t<kFormat == Format::kE4m3 && !kVsa, int32_t, float>;

using BlockScales = Vector<TileScales, 4>;

// As a loading warp leaves them in shared memory.
template <bool kVsa>
using StepKeys = std::conditional_t<kVsa, RunsOfKeys, BlockOfKeys<BlockScales>>;

}  // namespace thor_trt
