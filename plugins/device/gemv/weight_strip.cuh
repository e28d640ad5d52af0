// A warp's product of stored weights, in any format, with BF16 tokens in shared memory.
//
// The weights are mma.sync's 16-row operand and go from global memory straight to registers, where
// bit operations widen them exactly. A lane loads 16 adjacent bytes of a row, which permutes the
// depth; it reads the tokens in the same order. A strip is rows r to r + 7 and r + 32 to r + 39,
// whose swizzled block scales are adjacent.
#pragma once

#include "device/base/early_launch.cuh"
#include "device/base/mma.cuh"
#include "device/base/numbers.cuh"
#include "device/gemv/gemv.h"
#include "device/gemv/widen_to_bf16.cuh"

namespace thor_trt {

constexpr int kStripRows = 16, kStripRun = 8, kStripGap = 32;
constexpr int kStripSpan = 64;  // Four strips interleave to cover this many rows.
constexpr int kMmaTokens = 8;
constexpr int kStepBytes = 4 * kChunkBytes;  // Of each row, per load.
constexpr int kChunkValues = kChunkBytes / 2;

constexpr int strip_count(int64_t rows) {
  return static_cast<int>(round_up(rows, kStripSpan) / kStripRows);
}
constexpr int strip_start(int strip) { return strip / 4 * kStripSpan + strip % 4 * kStripRun; }
constexpr int strip_row(int index) { return index / kStripRun * kStripGap + index % kStripRun; }

// Of the four sums that a lane holds: the row within its strip, and the token.
__device__ inline int row_of_sum(int i) { return threadIdx.x % kWarp / 4 + i / 2 * kStripRun; }
__device__ inline int token_of_sum(int i) { return threadIdx.x % 4 * 2 + i % 2; }

__device__ inline float bf16_at(const uint8_t* values, int64_t index) {
  return __bfloat162float(load<__nv_bfloat16>(values + 2 * index));
}

// Turns a sum over one row of a matrix into that row's output.
struct RowScale {
  // The unit is kept apart, so that nothing waits for `factor` to load until it is used.
  float unit = 1, factor = 0, bias = 0;

  RowScale() = default;
  __device__ RowScale(const Projection& projection, int row) {
    if (row >= projection.weight.rows) return;
    unit = widened_unit(projection.weight.format);
    factor = projection.global_scales
                 ? projection.global_scales[uint32_t(row) / projection.rows_per_scale]
                 : 1;
    if (projection.bias) bias = bf16_at(projection.bias, row);
  }
  __device__ float operator()(float sum) const { return fmaf(sum * unit, factor, bias); }
};

__device__ inline float sigmoid(float x) { return __fdividef(1, 1 + __expf(-x)); }

__device__ inline float activate(Activation activation, float x) {
  if (activation == Activation::kNone) return x;
  return activation == Activation::kGelu ? gelu(x) : x * sigmoid(x);
}

// As Matrix::row_bytes, in a few 32-bit instructions.
__device__ inline uint32_t row_bytes(const Matrix& matrix) {
  static_assert(element_bits(Format{0}) == 16 && element_bits(Format{2}) == 4);
  return 2u * matrix.columns >> static_cast<int>(matrix.format);
}

// One lane's view of a strip. Rows past the matrix's end repeat others.
struct Strip {
  const uint8_t *near_row, *far_row;
  const uint8_t* scales;  // Null unless NVFP4.
  uint32_t last_chunk;    // Its offset in a row.

  Strip() = default;
  __device__ Strip(const Matrix& matrix, int first_row) {
    const uint32_t rows = matrix.rows, bytes = row_bytes(matrix);
    const uint32_t wanted = first_row + threadIdx.x % kWarp / 4, row = wanted < rows ? wanted : 0;
    near_row = matrix.data + uint64_t{row} * bytes;
    far_row = near_row + (row + kStripGap < rows ? kStripGap * bytes : 0);
    scales = matrix.block_scales ? &block_scale(matrix, row, 0) : nullptr;
    last_chunk = bytes - kChunkBytes;
  }
};

// Call from one warp.
__device__ inline void prefetch_strip(const Matrix& matrix, int first_row) {
  const int lane = threadIdx.x % kWarp, row = first_row + lane * kStripGap;
  if (lane < 2 && row + kStripRun <= matrix.rows) {
    prefetch_to_l2(matrix.data + int64_t{row} * row_bytes(matrix), kStripRun * row_bytes(matrix));
  }
  if (matrix.format != Format::kNvfp4 || first_row >= matrix.rows) return;
  constexpr int kTileDepth = kScaleTileColumns * kNvfp4Block;
#pragma unroll 1
  for (int column = lane / 4 * kTileDepth; column < matrix.columns; column += 8 * kTileDepth) {
    prefetch_to_l2(&block_scale(matrix, first_row + lane % 4 * 2, column));
  }
}

template <Format kFormat>
using FormatTag = std::integral_constant<Format, kFormat>;

template <class Body>
__device__ __forceinline__ void with_format(Format format, Body body) {
  if (format == Format::kNvfp4) return body(FormatTag<Format::kNvfp4>{});
  if (format == Format::kE4m3) return body(FormatTag<Format::kE4m3>{});
  body(FormatTag<Format::kBf16>{});
}

// A token's chunks in shared memory, with a gap after every eight against bank conflicts.
constexpr int chunk_offset(int chunk, int gap_bytes) {
  return chunk * kChunkBytes + chunk / 8 * gap_bytes;
}

// `kSteps` steps of `kStrips` strips, all in flight at once. Past a row's end they repeat it.
// A load that misses L2 brings in `kFetchBytes`.
template <int kStrips, int kSteps, int kFetchBytes = 256>
class WeightBatch {
 public:
  static constexpr int kBytes = kSteps * kStepBytes;

  // A whole warp's batch in shared memory. Two lanes share a pair of scale words.
  struct Parked {
    Words<4> data[kSteps][kStrips][2][kWarp];
    uint32_t scales[kSteps][kStrips][kWarp];
  };

  // As `fetch`, with asynchronous copies that the caller commits.
  __device__ __forceinline__ static void park(Parked& parked, const Strip (&strips)[kStrips],
                                              int first_byte) {
    const int lane = threadIdx.x % kWarp;
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      const uint32_t byte = lane_byte(strips[0], first_byte, step);
#pragma unroll
      for (int s = 0; s < kStrips; ++s) {
        copy_once(&parked.data[step][s][0][lane], strips[s].near_row + byte);
        copy_once(&parked.data[step][s][1][lane], strips[s].far_row + byte);
        if (strips[0].scales) {
          copy_word_async(
              &parked.scales[step][s][lane],
              strips[s].scales + (byte / kTileRowBytes * kScaleTileBytes + lane % 2 * 4));
        }
      }
    }
  }

  // Once every lane has waited for its copies. Afterwards `parked` is free.
  __device__ __forceinline__ void take(const Parked& parked) {
    const int lane = threadIdx.x % kWarp;
    __syncwarp();
#pragma unroll
    for (int i = 0; i < kSteps * kStrips; ++i) {
      const int step = i / kStrips, s = i % kStrips;
      data_[step][s][0] = parked.data[step][s][0][lane];
      data_[step][s][1] = parked.data[step][s][1][lane];
      scales_[step][s] = load<Words<2>>(&parked.scales[step][s][lane & ~1]);
    }
    __syncwarp();
  }

  // The strips' matrices have one format and width. `kScaled` may be false unless that is NVFP4.
  template <bool kScaled = true>
  __device__ __forceinline__ void fetch(const Strip (&strips)[kStrips], int first_byte) {
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      const uint32_t byte = lane_byte(strips[0], first_byte, step);
#pragma unroll
      for (int s = 0; s < kStrips; ++s) {
        data_[step][s][0] = load_once(strips[s].near_row + byte);
        data_[step][s][1] = load_once(strips[s].far_row + byte);
        if (kScaled && strips[0].scales) {
          scales_[step][s] =
              load<Words<2>>(strips[s].scales + byte / kTileRowBytes * kScaleTileBytes);
        }
      }
    }
  }

  // `token` points at this batch's depth in token lane / 4. Each further tile is `tile_bytes` on.
  // Past the row's end the values there must be zeros.
  template <Format kFormat, int kTiles, int kGapBytes, int kAllTiles>
  __device__ __forceinline__ void multiply(float (&sums)[kAllTiles][kStrips][4],
                                           const uint8_t* token, int tile_bytes = 0) const {
    constexpr int kChunks = 16 / element_bits(kFormat);  // Of tokens, per lane and step.
    token += chunk_offset(threadIdx.x % 4 * kChunks, kGapBytes);
#pragma unroll
    for (int i = 0; i < kSteps * kChunks; ++i) {
      const int step = i / kChunks, index = i % kChunks;
      Words<4> a[kStrips][2];
      widen_chunk<kFormat, false>(step, index, a);
#pragma unroll
      for (int tile = 0; tile < kTiles; ++tile) {
        auto b = load<Words<4>>(token + tile * tile_bytes +
                                chunk_offset(4 * step * kChunks + index, kGapBytes));
#pragma unroll
        for (int j = 0; j < 2 * kStrips; ++j) {
          const int s = j % kStrips, half = j / kStrips;
          mma_16x8x16<true>(sums[tile][s], a[s][half], b[2 * half], b[2 * half + 1]);
        }
      }
    }
  }

  // Values 8 * `index` on of a step, as mma.sync's operands for the two halves of a token's chunk.
  template <Format kFormat, bool kCrossed>
  __device__ __forceinline__ void widen_chunk(int step, int index,
                                              Words<4> (&a)[kStrips][2]) const {
#pragma unroll
    for (int s = 0; s < kStrips; ++s) {
      const Words<4> near = widen<kFormat, kCrossed>(data_[step][s][0], scales_[step][s][0], index);
      const Words<4> far = widen<kFormat, kCrossed>(data_[step][s][1], scales_[step][s][1], index);
      a[s][0] = {near[0], far[0], near[1], far[1]};
      a[s][1] = {near[2], far[2], near[3], far[3]};
    }
  }

 private:
  // A tile of swizzled scales, and the bytes of each row that it covers.
  static constexpr int kScaleTileBytes = kScaleTileRows * kScaleTileColumns;
  static constexpr int kTileRowBytes = kScaleTileColumns * kNvfp4Block / 2;

  __device__ static uint32_t lane_byte(const Strip& strip, int first_byte, int step) {
    return min(first_byte + step * kStepBytes + threadIdx.x % 4 * kChunkBytes, strip.last_chunk);
  }

  __device__ static void copy_once(void* target, const void* source) {
    static_assert(kFetchBytes == 128);
    asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16;" ::"r"(shared_address(target)),
                 "l"(source)
                 : "memory");
  }

  __device__ static Words<4> load_once(const void* address) {
    Words<4> words;
#define THOR_TRT_LOAD(size)                                                            \
  asm volatile("ld.global.L1::no_allocate.L2::" size ".v4.u32 {%0, %1, %2, %3}, [%4];" \
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])        \
               : "l"(address))
    static_assert(kFetchBytes == 128 || kFetchBytes == 256);
    if constexpr (kFetchBytes == 128) {
      THOR_TRT_LOAD("128B");
    } else {
      THOR_TRT_LOAD("256B");
    }
#undef THOR_TRT_LOAD
    return words;
  }

  Words<4> data_[kSteps][kStrips][2];
  Words<2> scales_[kSteps][kStrips];
};

}  // namespace thor_trt
