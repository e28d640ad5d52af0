// low_rank.a = a @ down.T, and low_rank.b = up / (what the epilogue multiplies a column by).
//
// Their product is then in the units of the GEMM's own sums, so the GEMM only has to go on for a
// few more steps. `a` is the GEMM's quantised operand: a quarter of the bytes of BF16 in NVFP4, and
// for some layers the only form in which the activations ever exist.
//
// A block takes 256 rows and one step of 64 ranks at a time. Each warp streams 32 rows straight
// into registers and widens them there, while `down` passes through shared memory.

#include "device/base/mma.cuh"
#include "device/gemm/gemm_epilogue.cuh"
#include "device/gemm/low_rank.h"
#include "device/gemv/widen_to_bf16.cuh"

namespace thor_trt {
namespace {

constexpr int kThreads = 256, kWarpRows = 32, kRows = kThreads / kWarp * kWarpRows;
constexpr int kRanks = LowRank::kStepRanks, kStages = 3;
constexpr int kChunkValues = kChunkBytes / 2;         // Of BF16.
constexpr int kQuad = 4;                              // Lanes that share a row in an MMA,
constexpr int kLaneRows = kWarpRows * kQuad / kWarp;  // and the rows that a lane has a share of.

struct Part {
  __device__ Part(const Lora& lora, const Gemm& gemm, int index) : rank(lora.entries[2 * index]) {
    const int64_t start = lora.entries[2 * index + 1],
                  up_start = start + int64_t{rank} * gemm.a.columns;
    const bool valid = rank > 0 && rank <= kMaxLoraRank && rank % kLoraRankMultiple == 0 &&
                       start >= 0 && start % kLoraRankMultiple == 0 &&
                       up_start + int64_t{rank} * gemm.low_rank.part_columns <= lora.factor_count;
    if (!valid) rank = 0;
    down = lora.factors + 2 * start;
    up = lora.factors + 2 * up_start;
  }

  __device__ int steps() const { return ceil_div(rank, kRanks); }

  int rank;
  const uint8_t *down, *up;
};

// Step `step` of part `index`, which is step `place` of all. A tile may hold columns of other
// parts too, and those get zeros.
__device__ void scale_up(const Gemm& gemm, const Part& part, int index, int step, int place) {
  constexpr int kChunks = kRanks / kChunkValues;
  const Matrix& out = gemm.low_rank.b;
  const Epilogue& epilogue = gemm.epilogue;
  const int first = index * gemm.low_rank.part_columns, end = first + gemm.low_rank.part_columns;
  const int rank = step * kRanks + threadIdx.x % kChunks * kChunkValues;
  const int end_of_tiles = min(round_up(end, kWidestTile), static_cast<int>(out.rows));
  for (int row =
           first / kWidestTile * kWidestTile + (blockIdx.x * kThreads + threadIdx.x) / kChunks;
       row < end_of_tiles; row += gridDim.x * kThreads / kChunks) {
    Floats<kChunkValues> values{};
    if (row >= first && row < end && rank < part.rank) {
      values = unpack_bf16(load<Words<4>>(part.up + 2 * (int64_t{row - first} * part.rank + rank)));
      const float scale =
          epilogue.global_scales ? epilogue.global_scales[row / epilogue.columns_per_scale] : 1;
      const float factor = 1 / usable_global_scale(scale);
#pragma unroll
      for (float& value : values.items) value *= factor;
    }
    store(out.data + row * out.row_bytes() + 2 * (place * kRanks + rank % kRanks),
          pack_bf16<kChunkValues>(values.items));
  }
}

// A lane loads pieces of 16 bytes, and an MMA takes its values in any order that `down` shares.
template <Format kFormat>
struct DownProjection {
  static constexpr int kPieceValues = 8 * kChunkBytes / element_bits(kFormat);
  static constexpr int kPieceChunks = kPieceValues / kChunkValues;   // Once widened.
  static constexpr int kPieces = kFormat == Format::kNvfp4 ? 1 : 2;  // Of a lane, in each row.
  static constexpr int kDepth = kQuad * kPieces * kPieceValues, kChunks = kDepth / kChunkValues;

  // The two rows that eight lanes read together must meet no bank twice. Neighbouring chunks stay
  // a pair, or cp.async would write them one at a time.
  struct Stage {
    Words<4> chunks[kRanks][kChunks];

    __device__ Words<4>& operator()(int row, int chunk) {
      const int by_row = row % 2 * (kPieceChunks == 1 ? kQuad : 1);
      return chunks[row][chunk ^ by_row ^ (kPieceChunks == 4 ? chunk / 8 * 2 : 0)];
    }
  };

  struct Share {
    Words<4> pieces[kLaneRows][kPieces];
    uint32_t scales[kLaneRows];
  };

  // Past the matrix's edges it repeats the last row or piece, which saves a test for each load.
  // Those rows are not stored, and those columns meet zeros.
  class RowReader {
   public:
    __device__ RowReader(const Matrix& a, int first_row)
        : last_piece_(a.columns / kPieceValues - 1) {
#pragma unroll
      for (int i = 0; i < kLaneRows; ++i) {
        const int row = min(first_row + 8 * i, static_cast<int>(a.rows) - 1);
        rows_[i] = a.data + row * a.row_bytes();
        if constexpr (kFormat == Format::kNvfp4) scales_[i] = &block_scale(a, row, 0);
      }
    }

    __device__ Share operator()(uint32_t depth) const {
      constexpr int kScaleTileBytes = kScaleTileRows * kScaleTileColumns;
      Share share{};
#pragma unroll
      for (int index = 0; index < kPieces; ++index) {
        const uint32_t piece =
            min(depth / kPieceValues + index * kQuad + threadIdx.x % kQuad, last_piece_);
#pragma unroll
        for (int i = 0; i < kLaneRows; ++i) {
          share.pieces[i][index] = load<Words<4>>(rows_[i] + piece * kChunkBytes);
          if constexpr (kFormat == Format::kNvfp4) {
            share.scales[i] = load<uint32_t>(scales_[i] + piece / 2 * kScaleTileBytes);
          }
        }
      }
      return share;
    }

   private:
    const uint8_t *rows_[kLaneRows], *scales_[kLaneRows];
    uint32_t last_piece_;
  };

  // Ranks are placed so that each lane ends with sixteen adjacent ones.
  class DownCopier {
   public:
    __device__ DownCopier(const uint8_t* down, int ranks, int columns) {
      const int chunk = threadIdx.x % kChunks;
#pragma unroll
      for (int i = 0; i < kCopies; ++i) {
        sources_[i] = down + 2 * (rank(i) * columns + chunk * kChunkValues);
        ends_[i] = rank(i) < ranks ? columns - chunk * kChunkValues : 0;
      }
    }

    __device__ void operator()(Stage& stage, int depth) const {
#pragma unroll
      for (int i = 0; i < kCopies; ++i) {
        const int row = rank(i) % 16 / 2 * 8 + rank(i) / 16 * 2 + rank(i) % 2;
        copy_chunk_async(&stage(row, threadIdx.x % kChunks), sources_[i] + 2u * depth,
                         depth < ends_[i]);
      }
      commit_copies();
    }

   private:
    static constexpr int kCopies = kRanks * kChunks / kThreads;
    __device__ static int rank(int copy) { return threadIdx.x / kChunks * kCopies + copy; }

    const uint8_t* sources_[kCopies];
    int ends_[kCopies];
  };

  __device__ static void multiply(const Share& share, Stage& stage,
                                  float (&sums)[kWarpRows / 16][kRanks / 8][4]) {
    const int lane = threadIdx.x % kWarp;
#pragma unroll
    for (int chunk = 0; chunk < kPieces * kPieceChunks; ++chunk) {
      const int piece = chunk / kPieceChunks * kQuad + lane % kQuad;
      Words<4> a[kLaneRows];
#pragma unroll
      for (int i = 0; i < kLaneRows; ++i) {
        a[i] = widen<kFormat, false>(share.pieces[i][chunk / kPieceChunks], share.scales[i],
                                     chunk % kPieceChunks);
      }
#pragma unroll
      for (int n = 0; n < kRanks / 8; ++n) {
        const Words<4> b = stage(8 * n + lane / kQuad, piece * kPieceChunks + chunk % kPieceChunks);
#pragma unroll
        for (int k = 0; k < 4; k += 2) {
#pragma unroll
          for (int m = 0; m < kLaneRows; m += 2) {
            mma_16x8x16<true>(sums[m / 2][n], {a[m][k], a[m + 1][k], a[m][k + 1], a[m + 1][k + 1]},
                              b[k], b[k + 1]);
          }
        }
      }
    }
  }

  __device__ static void run(const Gemm& gemm, const Part& part, int step, int place, int tile_row,
                             Stage* stages) {
    const Matrix &a = gemm.a, &out = gemm.low_rank.a;
    const int lane = threadIdx.x % kWarp;
    const int first_row = tile_row + threadIdx.x / kWarp * kWarpRows + lane / kQuad;
    const RowReader read(a, first_row);
    const DownCopier copy(part.down + 2 * int64_t{step} * kRanks * a.columns,
                          part.rank - step * kRanks, a.columns);
    float sums[kWarpRows / 16][kRanks / 8][4] = {};

    __syncthreads();
#pragma unroll
    for (int i = 0; i < kStages - 1; ++i) copy(stages[i], i * kDepth);
    Share shares[2] = {read(0)};
    for (int depth = 0, stage = 0, spare = kStages - 1; depth < a.columns;) {
#pragma unroll
      for (int i = 0; i < 2; ++i, depth += kDepth) {
        shares[1 - i] = read(depth + kDepth);
        wait_for_copies<kStages - 2>();
        __syncthreads();
        copy(stages[spare], depth + (kStages - 1) * kDepth);
        multiply(shares[i], stages[stage], sums);
        spare = stage, stage = stage + 1 < kStages ? stage + 1 : 0;
      }
    }
    wait_for_copies<0>();

    const float unit = widened_unit(kFormat) / gemm.epilogue.factor;
#pragma unroll
    for (int i = 0; i < kLaneRows; ++i) {
      Words<kRanks / 8> pairs;
#pragma unroll
      for (int n = 0; n < kRanks / 8; ++n) {
        const float* pair = &sums[i / 2][n][i % 2 * 2];
        pairs[n] = pack_bf16(pair[0] * unit, pair[1] * unit);
      }
      const int row = first_row + 8 * i, column = place * kRanks + lane % kQuad * kRanks / kQuad;
      if (row < a.rows) store(out.data + row * out.row_bytes() + 2 * column, pairs);
    }
  }
};

template <Format kFormat>
__global__ __launch_bounds__(kThreads,
                             1) void prepare_low_rank_kernel(const __grid_constant__ Lora lora,
                                                             const __grid_constant__ Gemm gemm) {
  auto* stages = dynamic_shared<typename DownProjection<kFormat>::Stage>();
  const bool reports = blockIdx.x == 0 && threadIdx.x == 0;
  int steps = 0;
  if (reports) gemm.low_rank.first_steps[0] = 0;
  for (int index = 0; index < lora.parts; ++index) {
    const Part part(lora, gemm, index);
    for (int step = 0; step < part.steps(); ++step) scale_up(gemm, part, index, step, steps++);
    if (reports) gemm.low_rank.first_steps[index + 1] = steps;
  }

  // Neighbouring blocks take the same rows, which L2 then serves to all but one of them.
  const int jobs = steps * static_cast<int>(ceil_div(gemm.a.rows, kRows));
  for (int job = blockIdx.x; job < jobs; job += gridDim.x) {
    int step = job % steps;
    Part part(lora, gemm, 0);
    for (int index = 1; step >= part.steps(); ++index) {
      step -= part.steps();
      part = Part(lora, gemm, index);
    }
    DownProjection<kFormat>::run(gemm, part, step, job % steps, job / steps * kRows, stages);
  }
}

template <Format kFormat>
void launch(const Lora& lora, const Gemm& gemm, const Gpu& gpu, Stream stream) {
  launch_kernel(prepare_low_rank_kernel<kFormat>, gpu.multiprocessors, kThreads,
                kStages * sizeof(typename DownProjection<kFormat>::Stage), stream, lora, gemm);
}

}  // namespace

void prepare_low_rank(const Lora& lora, const Gemm& gemm, const Gpu& gpu, Stream stream) {
  if (gemm.a.format == Format::kNvfp4) return launch<Format::kNvfp4>(lora, gemm, gpu, stream);
  if (gemm.a.format == Format::kE4m3) return launch<Format::kE4m3>(lora, gemm, gpu, stream);
  launch<Format::kBf16>(lora, gemm, gpu, stream);
}

}  // namespace thor_trt
