// For kernels whose blocks keep a few whole tokens in shared memory while their warps split the
// depth of a strip.
#pragma once

#include "device/base/rows.cuh"
#include "device/gemv/weight_strip.cuh"

namespace thor_trt {

constexpr int kGemvSteps = 4;  // In flight for each warp, over all its strips.
constexpr int kMostGemvWarps = 16;

// BF16 rows in shared memory, padded with zeros to whole batches of any format.
class StagedRows {
 public:
  static constexpr int pitch(int columns) {
    return 2 * round_up(columns, 2 * kGemvSteps * kStepBytes) + kChunkBytes;
  }

  // With a norm there are at most kGemvRows rows.
  __device__ StagedRows(uint8_t* memory, int rows, int columns, RmsNorm norm = {})
      : memory_(memory), rows_(rows), columns_(columns), pitch_(pitch(columns)), norm_(norm) {}

  __device__ uint8_t* row(int index) const { return memory_ + index * pitch_; }

  // Loads return in order, so call this before starting slower ones. Each thread takes the same
  // columns of every row.
  __device__ void start_copy(const uint8_t* source) {
    copy(source, 0, 1, threadIdx.x, blockDim.x);
    const int column = threadIdx.x * kChunkValues;
    if (norm_.weight && column < columns_) gain_ = load<Values>(norm_.weight + column);
  }

  // Likewise for many short rows, which have no norm: a warp takes each.
  __device__ void start_copy_by_warps(const uint8_t* source) const {
    copy(source, threadIdx.x / kWarp, blockDim.x / kWarp, threadIdx.x % kWarp, kWarp);
  }

  // In place of a copy, for rows in E4M3.
  __device__ void widen(const uint8_t* source) const {
#pragma unroll 1
    for (int column = threadIdx.x * kChunkValues; 2 * column < pitch_ - kChunkBytes;
         column += blockDim.x * kChunkValues) {
      Words<2> codes[kGemvRows] = {};
#pragma unroll
      for (int i = 0; i < kGemvRows; ++i) {
        if (i < rows_ && column < columns_)
          codes[i] = load<Words<2>>(source + i * columns_ + column);
      }
#pragma unroll
      for (int i = 0; i < kGemvRows && i < rows_; ++i) {
        Words<4> pairs;
#pragma unroll
        for (int j = 0; j < 4; ++j) {  // Through FP16, which keeps a NaN.
          const float2 pair =
              __half22float2(bit_cast<__half2>(e4m3_pair_to_half(codes[i][j / 2] >> j % 2 * 16)));
          pairs[j] = pack_bf16(pair.x, pair.y);
        }
        store(row(i) + 2 * column, pairs);
      }
    }
  }

  // Waits for all copies, and applies the norm.
  __device__ void finish() {
    wait_for_copies<0>();
    if (norm_.weight) normalise();
    __syncthreads();
  }

  // After `finish`.
  __device__ void store_row(int index, uint8_t* target) const {
#pragma unroll 1
    for (int byte = threadIdx.x * kChunkBytes; byte < 2 * columns_;
         byte += blockDim.x * kChunkBytes)
      store(target + byte, load<uint4>(row(index) + byte));
  }

 private:
  using Values = Floats<kChunkValues>;

  __device__ void copy(const uint8_t* source, int first_row, int row_step, int first_chunk,
                       int chunk_step) const {
#pragma unroll 1
    for (int byte = first_chunk * kChunkBytes; byte < pitch_ - kChunkBytes;
         byte += chunk_step * kChunkBytes) {
      const bool valid = byte < 2 * columns_;
#pragma unroll 1
      for (int i = first_row; i < rows_; i += row_step) {
        copy_chunk_async(row(i) + byte, source + (valid ? 2 * i * columns_ + byte : 0), valid);
      }
    }
    commit_copies();
  }

  // A thread reads only the chunks that it copied.
  __device__ void normalise() {
    __shared__ float squares[kGemvRows][kMostGemvWarps];
    const int lane = threadIdx.x % kWarp, warps = blockDim.x / kWarp;
    const int first = threadIdx.x * kChunkValues, step = blockDim.x * kChunkValues;
    float sums[kGemvRows] = {};
#pragma unroll 1
    for (int column = first; column < columns_; column += step) {
#pragma unroll
      for (int i = 0; i < kGemvRows && i < rows_; ++i) sums[i] += sum_of_squares(values(i, column));
    }
    // Halving the lanes that carry each row's sum takes far fewer shuffles than a sum for each.
#pragma unroll
    for (int half = kGemvRows / 2; half > 0; half /= 2) {
#pragma unroll
      for (int i = 0; i < half; ++i) {
        const bool upper = lane & half;
        const float given = upper ? sums[i] : sums[i + half];
        sums[i] = (upper ? sums[i + half] : sums[i]) + __shfl_xor_sync(kAllLanes, given, half);
      }
    }
    const auto over_groups = [](float sum) {
      sum += __shfl_xor_sync(kAllLanes, sum, kGemvRows);
      return sum + __shfl_xor_sync(kAllLanes, sum, 2 * kGemvRows);
    };
    const float of_warp = over_groups(sums[0]);
    if (lane < kGemvRows) squares[lane][threadIdx.x / kWarp] = of_warp;
    __syncthreads();

    float total = 0;  // Of row `lane % kGemvRows`.
#pragma unroll
    for (int i = 0; i < kMostGemvWarps; i += kWarp / kGemvRows) {
      const int warp = i + lane / kGemvRows;
      if (warp < warps) total += squares[lane % kGemvRows][warp];
    }
    const float factors = rsqrtf(__fdividef(over_groups(total), columns_) + norm_.epsilon);
#pragma unroll 1
    for (int column = first; column - lane * kChunkValues < columns_; column += step) {
      const bool valid = column < columns_;
      if (valid && column != first) gain_ = load<Values>(norm_.weight + column);
#pragma unroll 1
      for (int i = 0; i < rows_; ++i) {
        const float factor = __shfl_sync(kAllLanes, factors, i);
        if (!valid) continue;
        Values x = values(i, column);
#pragma unroll
        for (int j = 0; j < kChunkValues; ++j) x[j] = x[j] * factor * gain_[j];
        store(row(i) + 2 * column, pack_bf16<kChunkValues>(x.items));
      }
    }
  }

  __device__ Values values(int index, int column) const {
    return unpack_bf16(load<Words<4>>(row(index) + 2 * column));
  }

  uint8_t* memory_;
  int rows_, columns_, pitch_;
  RmsNorm norm_;
  Values gain_{};
};

// A warp's share of one strip after another: batch `first` of their rows, and every `stride`th.
// Each half of a batch is fetched again as soon as it has been used, across strips too.
template <int kStrips, int kFetchBytes = 256>
class StripReader {
  using Half = WeightBatch<kStrips, kGemvSteps / kStrips / 2, kFetchBytes>;

 public:
  static constexpr int kBatchBytes = 2 * Half::kBytes;
  using Strips = Strip[kStrips];

  __device__ StripReader(int first, int stride)
      : first_byte_(first * kBatchBytes), stride_(stride * kBatchBytes) {}

  // Starts the first loads, so that other work can hide them. `aim(strips)` says from where, or
  // returns false if there is nothing more to read.
  template <class Aim>
  __device__ __forceinline__ void open(Aim aim) {
    if (!aim(strips_)) return;
    halves_[0].fetch(strips_, first_byte_);
    halves_[1].fetch(strips_, first_byte_ + Half::kBytes);
  }

  // False if the open rows end before this warp's first batch.
  __device__ bool has_share() const { return first_byte_ <= strips_[0].last_chunk; }

  // Multiplies the open strips, and opens the next. `token` is the staged row of token lane / 4.
  template <class Aim>
  __device__ __forceinline__ void multiply(Format format, const uint8_t* token,
                                           float (&sums)[1][kStrips][4], Aim aim_next) {
    const int end = strips_[0].last_chunk + kChunkBytes;
#pragma unroll 1
    for (int byte = first_byte_; byte < end; byte += stride_) {
      const bool is_last = byte + stride_ >= end, more = !is_last || aim_next(strips_);
      const int next_byte = is_last ? first_byte_ : byte + stride_;
      with_format(format, [&](auto tag) {
        constexpr Format kFormat = decltype(tag)::value;
        constexpr int kWidening = 16 / element_bits(kFormat);
#pragma unroll
        for (int i = 0; i < 2; ++i) {
          halves_[i].template multiply<kFormat, 1>(sums,
                                                   token + (byte + i * Half::kBytes) * kWidening);
          if (more) halves_[i].fetch(strips_, next_byte + i * Half::kBytes);
        }
      });
    }
  }

 private:
  int first_byte_, stride_;
  Strips strips_;
  Half halves_[2];
};

// Adds warps' sums in a fixed order. Output i is row i % 16 of a strip, for token i / 16.
template <int kStrips, int kMostWarps>
struct WarpSums {
  static constexpr int kOutputs = kMmaTokens * kStripRows;

  // A barrier must follow.
  __device__ void put(const float (&sums)[1][kStrips][4]) {
#pragma unroll
    for (int i = 0; i < 4 * kStrips; ++i) {
      parts[threadIdx.x / kWarp][i / 4][token_of_sum(i % 4) * kStripRows + row_of_sum(i % 4)] =
          sums[0][i / 4][i % 4];
    }
  }

  __device__ float total(int strip, int output, int first_warp, int warps) const {
    float sum = 0;
#pragma unroll 4
    for (int warp = first_warp; warp < first_warp + warps; ++warp)
      sum += parts[warp][strip][output];
    return sum;
  }

  float parts[kMostWarps][kStrips][kOutputs];
};

}  // namespace thor_trt
