// For kernels whose blocks keep a few whole tokens in shared memory while their warps split the
// depth of a strip.
#pragma once

#include "device/base/cached_copy.cuh"
#include "device/base/rows.cuh"
#include "device/gemv/weight_strip.cuh"

namespace thor_trt {

constexpr int kGemvSteps = 4;  // In flight for each warp, over all its strips.
constexpr int kMostGemvWarps = 16;

// Rows that meet NVFP4 weights are staged `mixed`: each chunk is crossed, which saves instructions
// for every strip, and lies here, so that the four lanes that read one row meet in no bank.
constexpr uint32_t mixed_place(uint32_t byte) { return byte ^ (byte >> 2 & 2 * kChunkBytes); }

// BF16 rows in shared memory, padded with zeros to whole batches of any format.
class StagedRows {
 public:
  static constexpr int kBatchColumns = 2 * kGemvSteps * kStepBytes;  // In NVFP4.

  static constexpr int pitch(int columns) {
    return 2 * round_up(columns, kBatchColumns) + kChunkBytes;
  }

  // The most columns, in whole batches, whose pitch is at most `bytes`.
  static constexpr int columns_in(int bytes) {
    return (bytes - kChunkBytes) / 2 / kBatchColumns * kBatchColumns;
  }

  __device__ StagedRows(uint8_t* memory, int rows, int columns, bool mixed, RmsNorm norm = {})
      : memory_(memory),
        rows_(rows),
        columns_(columns),
        pitch_(pitch(columns)),
        mixed_(mixed),
        norm_(norm) {}

  __device__ uint8_t* row(int index) const { return memory_ + index * pitch_; }

  // Loads return in order, so call this before starting slower ones. Each thread takes the same
  // columns of every row.
  __device__ void start_copy(const uint8_t* source) { start_copy(source, columns_); }

  // Of the first columns of longer rows.
  __device__ void start_copy(const uint8_t* source, int source_columns) {
#pragma unroll 1
    for (int byte = threadIdx.x * kChunkBytes; byte < pitch_ - kChunkBytes;
         byte += blockDim.x * kChunkBytes) {
      const bool valid = byte < 2 * columns_;
      uint8_t* target = chunk(0, byte);
      const uint8_t* from = source + (valid ? byte : 0);
#pragma unroll 1
      for (int i = 0; i < rows_; ++i, target += pitch_, from += 2 * source_columns)
        copy_cached_chunk_async(target, from, valid);
    }
    commit_copies();
    const int column = threadIdx.x * kChunkValues;
    if (norm_.weight && column < columns_) gain_ = load<Values>(norm_.weight + column);
  }

  // Waits for all copies, and applies the norm, for which the rows must fit `kTiles` tiles.
  template <int kTiles = 1>
  __device__ void finish() {
    wait_for_copies<0>();
    if (norm_.weight) {
      normalise<kTiles>();
    } else if (mixed_) {
#pragma unroll 1
      for (int byte = threadIdx.x * kChunkBytes; byte < 2 * columns_;
           byte += blockDim.x * kChunkBytes) {
#pragma unroll 2
        for (int i = 0; i < rows_; ++i)
          store(chunk(i, byte), crossed(load<Words<4>>(chunk(i, byte))));
      }
    }
    __syncthreads();
  }

  // After `finish`, unless they are mixed.
  __device__ void store_row(int index, uint8_t* target) const {
#pragma unroll 1
    for (int byte = threadIdx.x * kChunkBytes; byte < 2 * columns_;
         byte += blockDim.x * kChunkBytes)
      store(target + byte, load<uint4>(row(index) + byte));
  }

 private:
  using Values = Floats<kChunkValues>;

  __device__ uint8_t* chunk(int index, int byte) const {
    return row(index) + (mixed_ ? mixed_place(byte) : byte);
  }

  __device__ static float sum_over_quarters(float sum) {
    sum += __shfl_xor_sync(kAllLanes, sum, kMmaTokens);
    return sum + __shfl_xor_sync(kAllLanes, sum, 2 * kMmaTokens);
  }

  // This warp's part of the squares of row `first_row + lane % 8`.
  __device__ float warp_squares(int first_row) const {
    float sums[kMmaTokens] = {};
#pragma unroll 1
    for (int column = threadIdx.x * kChunkValues; column < columns_;
         column += blockDim.x * kChunkValues) {
#pragma unroll
      for (int i = 0; i < kMmaTokens && first_row + i < rows_; ++i) {
        const Values x = values(first_row + i, column);
#pragma unroll
        for (int j = 0; j < kChunkValues; ++j) sums[i] = fmaf(x[j], x[j], sums[i]);
      }
    }
    // Halving the lanes that carry each row's sum takes far fewer shuffles than a sum for each.
#pragma unroll
    for (int half = kMmaTokens / 2; half > 0; half /= 2) {
#pragma unroll
      for (int i = 0; i < half; ++i) {
        const bool upper = threadIdx.x & half;
        const float given = upper ? sums[i] : sums[i + half];
        sums[i] = (upper ? sums[i + half] : sums[i]) + __shfl_xor_sync(kAllLanes, given, half);
      }
    }
    return sum_over_quarters(sums[0]);
  }

  // A thread reads only the chunks that it copied.
  template <int kTiles>
  __device__ void normalise() {
    constexpr int kRows = kTiles * kMmaTokens;
    static_assert(kRows <= kWarp);
    __shared__ float squares[kMostGemvWarps][kRows];
    const int lane = threadIdx.x % kWarp, warps = blockDim.x / kWarp;
#pragma unroll
    for (int first = 0; first < kRows; first += kMmaTokens) {
      const float of_warp = warp_squares(first);
      if (lane < kMmaTokens) squares[threadIdx.x / kWarp][first + lane] = of_warp;
    }
    __syncthreads();

    float factors = 0;  // Of row `lane`.
#pragma unroll
    for (int tile = 0; tile < kTiles; ++tile) {
      float total = 0;
#pragma unroll
      for (int i = 0; i < kMostGemvWarps; i += kWarp / kMmaTokens) {
        const int warp = i + lane / kMmaTokens;
        if (warp < warps) total += squares[warp][tile * kMmaTokens + lane % kMmaTokens];
      }
      total = sum_over_quarters(total);
      if (tile == 0 || lane / kMmaTokens == tile) factors = total;
    }
    factors = rsqrtf(fmaf(factors, __fdividef(1, columns_), norm_.epsilon));
    const int first = threadIdx.x * kChunkValues, step = blockDim.x * kChunkValues;
#pragma unroll 1
    for (int column = first; column - lane * kChunkValues < columns_; column += step) {
      const bool valid = column < columns_;
      if (valid && column != first) gain_ = load<Values>(norm_.weight + column);
#pragma unroll(kTiles* kTiles)
      for (int i = 0; i < rows_; ++i) {
        const float factor = __shfl_sync(kAllLanes, factors, i);
        if (!valid) continue;
        Values x = values(i, column);
#pragma unroll
        for (int j = 0; j < kChunkValues; ++j) x[j] = x[j] * factor * gain_[j];
        const Words<4> packed = pack_bf16<kChunkValues>(x.items);
        store(chunk(i, 2 * column), mixed_ ? crossed(packed) : packed);
      }
    }
  }

  __device__ Values values(int index, int column) const {
    return unpack_bf16(load<Words<4>>(chunk(index, 2 * column)));
  }

  uint8_t* memory_;
  int rows_, columns_, pitch_;
  bool mixed_;
  RmsNorm norm_;
  Values gain_{};
};

// The end of a token that is too long to be staged whole. It meets only NVFP4 weights.
struct UnstagedEnd {
  __device__ Words<4> chunk(uint32_t byte) const {
    return byte < 2 * columns ? crossed(load<Words<4>>(row + byte)) : Words<4>{};
  }

  const uint8_t* row;  // In global memory, from its first column.
  uint32_t staged_columns, columns;
};

// A warp's share of one strip after another: batch `first` of their rows, and every `stride`th.
// Each half of a batch is fetched again as soon as it has been used, across strips too.
//
// A warp can wait only for all its loads to registers at once, so memory idles while it widens
// them. With `kParks` they wait in shared memory, where each half is awaited alone. The sums are
// the same.
template <int kStrips, int kFetchBytes = 256, bool kParks = false>
class StripReader {
  static constexpr int kHalfSteps = kGemvSteps / kStrips / 2;
  using Half = WeightBatch<kStrips, kHalfSteps, kFetchBytes>;

 public:
  static constexpr int kBatchBytes = 2 * Half::kBytes;
  static constexpr int kWarpBytes = kParks ? 2 * sizeof(typename Half::Parked) : 0;
  using Strips = Strip[kStrips];

  // `memory` is shared and best aligned to 128 bytes, with kWarpBytes for each warp of the block.
  __device__ StripReader(int first, int stride, uint8_t* memory = nullptr)
      : first_byte_(first * kBatchBytes),
        stride_(stride * kBatchBytes),
        parked_(
            reinterpret_cast<typename Half::Parked*>(memory + threadIdx.x / kWarp * kWarpBytes)) {}

  // Starts the first loads, so that other work can hide them. `aim(strips)` says from where, or
  // returns false if there is nothing more to read.
  template <class Aim>
  __device__ __forceinline__ void open(Aim aim) {
    if (!aim(strips_)) return;
    fetch(0, first_byte_);
    fetch(1, first_byte_);
  }

  // False if the open rows end before this warp's first batch.
  __device__ bool has_share() const { return first_byte_ <= strips_[0].last_chunk; }

  // In place of `multiply`, if it has no share.
  template <class Aim>
  __device__ __forceinline__ void skip(Aim aim_next) {
    if constexpr (kParks) wait_for_copies<0>();  // They might land after the next ones.
    open(aim_next);
  }

  // Multiplies the open strips, and opens the next. `token` is the staged row of token lane / 4,
  // and that of the next tile is `tile_bytes` on. They are mixed for NVFP4, or if `kAlwaysMixed`.
  template <bool kAlwaysMixed = false, int kTiles, class Aim, class End = std::nullptr_t>
  __device__ __forceinline__ void multiply(Format format, const uint8_t* token,
                                           float (&sums)[kTiles][kStrips][4], Aim aim_next,
                                           int tile_bytes = 0, End token_end = nullptr) {
    const int end = strips_[0].last_chunk + kChunkBytes;
#pragma unroll 1
    for (int byte = first_byte_; byte < end; byte += stride_) {
      const bool is_last = byte + stride_ >= end, more = !is_last || aim_next(strips_);
      const int next_byte = is_last ? first_byte_ : byte + stride_;
      const auto use = [&](auto tag, const Half& half, int i) {
        constexpr Format kFormat = decltype(tag)::value;
        multiply_half<kFormat, kAlwaysMixed || kFormat == Format::kNvfp4>(
            half, sums, token, byte + i * Half::kBytes, tile_bytes);
      };
      if constexpr (std::is_same_v<End, UnstagedEnd>) {
        static_assert(!kParks && kStrips == 1 && kTiles == 1);
        const bool is_staged = 2 * byte < token_end.staged_columns;
#pragma unroll
        for (int i = 0; i < 2; ++i) {
          if (is_staged) {
            use(FormatTag<Format::kNvfp4>{}, halves_[i], i);
          } else {
            multiply_unstaged(halves_[i], sums[0][0], token_end, byte + i * Half::kBytes);
          }
          if (more) fetch(i, next_byte);
        }
      } else if constexpr (kParks) {
#pragma unroll 1
        for (int i = 0; i < 2; ++i) {
          Half half;
          wait_for_copies<1>();
          half.take(parked_[i]);
          more ? fetch(i, next_byte) : commit_copies();
          with_format(format, [&](auto tag) { use(tag, half, i); });
        }
      } else {
        with_format(format, [&](auto tag) {
#pragma unroll
          for (int i = 0; i < 2; ++i) {
            use(tag, halves_[i], i);
            if (more) fetch(i, next_byte);
          }
        });
      }
    }
  }

 private:
  template <Format kFormat, bool kMixed, int kTiles>
  __device__ __forceinline__ static void multiply_half(const Half& half,
                                                       float (&sums)[kTiles][kStrips][4],
                                                       const uint8_t* token, uint32_t byte,
                                                       int tile_bytes) {
    constexpr int kChunks = 16 / element_bits(kFormat);  // Of tokens, per lane and step.
    constexpr bool kIsNvfp4 = kFormat == Format::kNvfp4;
    const uint32_t first = byte * kChunks, own = threadIdx.x % 4 * kChunks * kChunkBytes;
#pragma unroll
    for (int i = 0; i < kHalfSteps * kChunks; ++i) {
      const int step = i / kChunks, index = i % kChunks, skipped = step * kChunks * kStepBytes;
      // Written so that most of each offset is a constant.
      const uint32_t offset = kIsNvfp4 ? first + skipped +
                                             mixed_place(own + index / 2 * 2 * kChunkBytes) +
                                             index % 2 * kChunkBytes
                              : kMixed ? mixed_place(first + skipped + own) + index * kChunkBytes
                                       : first + skipped + own + index * kChunkBytes;
      Words<4> a[kStrips][2];
      half.template widen_chunk<kFormat, kMixed>(step, index, a);
#pragma unroll
      for (int tile = 0; tile < kTiles; ++tile) {
        const auto b = load<Words<4>>(token + tile * tile_bytes + offset);
#pragma unroll
        for (int j = 0; j < 2 * kStrips; ++j) {
          const int s = j % kStrips, part = j / kStrips;
          mma_16x8x16<true>(sums[tile][s], a[s][part], b[2 * part], b[2 * part + 1]);
        }
      }
    }
  }

  // The products of `multiply_half`, in its order.
  __device__ __forceinline__ static void multiply_unstaged(const Half& half, float (&sums)[4],
                                                           const UnstagedEnd& token,
                                                           uint32_t byte) {
    constexpr int kChunks = 16 / element_bits(Format::kNvfp4);
    const uint32_t first = (byte + threadIdx.x % 4 * kChunkBytes) * kChunks;
    Words<4> b[kHalfSteps * kChunks];  // All at once, since each waits for L2.
#pragma unroll
    for (int i = 0; i < kHalfSteps * kChunks; ++i)
      b[i] = token.chunk(first + i / kChunks * kChunks * kStepBytes + i % kChunks * kChunkBytes);
#pragma unroll
    for (int i = 0; i < kHalfSteps * kChunks; ++i) {
      Words<4> a[1][2];
      half.template widen_chunk<Format::kNvfp4, true>(i / kChunks, i % kChunks, a);
      mma_16x8x16<true>(sums, a[0][0], b[i][0], b[i][1]);
      mma_16x8x16<true>(sums, a[0][1], b[i][2], b[i][3]);
    }
  }

  __device__ __forceinline__ void fetch(int half, int batch_byte) {
    if constexpr (kParks) {
      Half::park(parked_[half], strips_, batch_byte + half * Half::kBytes);
      commit_copies();
    } else {
      halves_[half].fetch(strips_, batch_byte + half * Half::kBytes);
    }
  }

  int first_byte_, stride_;
  typename Half::Parked* parked_;
  Strips strips_;
  Half halves_[2];
};

// One warp's sums, in an array of them. Output i is row i % 16 of a strip, for token i / 16.
template <int kStrips, int kTiles = 1>
struct WarpSums {
  // A barrier must follow.
  __device__ void put(const float (&sums)[kTiles][kStrips][4]) {
#pragma unroll
    for (int i = 0; i < 4 * kStrips * kTiles; ++i) {
      const int tile = i / 4 / kStrips, strip = i / 4 % kStrips;
      const int token = tile * kMmaTokens + token_of_sum(i % 4);
      outputs[strip][token * kStripRows + row_of_sum(i % 4)] = sums[tile][strip][i % 4];
    }
  }

  // Over this warp and the next `warps` - 1, in that order.
  __device__ float total(int warps, int strip, int output) const {
    float sum = 0;
#pragma unroll 4
    for (int warp = 0; warp < warps; ++warp) sum += this[warp].outputs[strip][output];
    return sum;
  }

  float outputs[kStrips][kTiles * kMmaTokens * kStripRows];
};

}  // namespace thor_trt
