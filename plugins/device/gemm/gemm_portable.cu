// out = epilogue(a @ b.T) on mma.sync, in 128x128 tiles with FP32 sums.
//
// E4M3 and NVFP4 values are exact in FP16, so they are decoded on their way to shared memory and
// the product is the one that FP8 and FP4 tensor cores compute. Eight warps each own 64x32 of the
// tile.
#include "device/base/mma.cuh"
#include "device/gemm/gemm_epilogue.cuh"
#include "device/gemm/tile_order.h"

namespace thor_trt {
namespace {

constexpr int kTile = 128, kDepth = 64, kThreads = 256;
constexpr int kWarpRows = 64, kWarpColumns = 32;
constexpr int kOperandPitch = kDepth + 8, kSumPitch = kTile + 8;  // Padded against bank conflicts.
constexpr int kPiece = 16;  // Elements that a thread loads and decodes together.
constexpr int kPieces = kTile * kDepth / kPiece / kThreads;

union Shared {
  uint16_t operands[2][2][kTile][kOperandPitch];  // [stage][a or b]
  float sums[kTile][kSumPitch];
};

template <Format kFormat>
struct Piece {
  Words<kPiece * element_bits(kFormat) / 32> words{};
  uint32_t scale = 0;

  __device__ static Piece fetch(const Matrix& matrix, int row, int column) {
    Piece piece;
    if (row >= matrix.rows || column >= matrix.columns) return piece;
    const int64_t element = int64_t{row} * matrix.columns + column;
    piece.words = load<decltype(words)>(matrix.data + element * element_bits(kFormat) / 8);
    if (kFormat == Format::kNvfp4) piece.scale = block_scale(matrix, row, column);
    return piece;
  }

  __device__ Words<kPiece / 2> decode() const {
    Words<kPiece / 2> pairs;
#pragma unroll
    for (int i = 0; i < kPiece / 2; ++i) {
      if constexpr (kFormat == Format::kBf16) {
        pairs[i] = words[i];
      } else if constexpr (kFormat == Format::kE4m3) {
        pairs[i] = e4m3_pair_to_half(words[i / 2] >> i % 2 * 16);
      } else {
        const Words<2> high_bytes{0x3e3c3800, 0x46444240};  // Of E2M1's magnitudes in FP16.
        const uint32_t four = look_up_e2m1(words[i / 4] >> i / 2 % 2 * 16, high_bytes);
        const auto codes = bit_cast<__half2>(__byte_perm(four, 0, i % 2 ? 0x3424 : 0x1404));
        pairs[i] = bit_cast<uint32_t>(codes * bit_cast<__half2>(e4m3_pair_to_half(scale * 0x101)));
      }
    }
    return pairs;
  }
};

struct Tile {
  // Adds a @ b.T over the columns from `first` to `end`.
  template <Format kFormat>
  __device__ __forceinline__ void multiply(const Matrix& left, const Matrix& right, int first,
                                           int end) {
    const int piece_row = threadIdx.x / 4, piece_column = threadIdx.x % 4 * kPiece;
    Piece<kFormat> pieces[2][kPieces];
    const auto fetch = [&](int depth) {
      if (depth >= end) return;
#pragma unroll
      for (int i = 0; i < kPieces; ++i) {
        const int row = piece_row + i * kTile / kPieces;
        pieces[0][i] = Piece<kFormat>::fetch(left, corner.row + row, depth + piece_column);
        pieces[1][i] = Piece<kFormat>::fetch(right, corner.column + row, depth + piece_column);
      }
    };

    fetch(first);
    for (int depth = first, stage = 0; depth < end; depth += kDepth, stage ^= 1) {
      auto& operands = shared.operands[stage];
#pragma unroll
      for (int i = 0; i < 2 * kPieces; ++i) {
        store(&operands[i % 2][piece_row + i / 2 * kTile / kPieces][piece_column],
              pieces[i % 2][i / 2].decode());
      }
      __syncthreads();
      fetch(depth + kDepth);
#pragma unroll
      for (int k = lane / 16 * 8, step = 0; step < kDepth / 16; ++step, k += 16) {
        Words<4> b[kWarpColumns / 16];
#pragma unroll
        for (int n = 0; n < kWarpColumns / 16; ++n) {
          b[n] = load_matrices(&operands[1][warp_column + 16 * n + lane % 16][k]);
        }
#pragma unroll
        for (int m = 0; m < kWarpRows / 16; ++m) {
          const Words<4> a = load_matrices(&operands[0][warp_row + 16 * m + lane % 16][k]);
#pragma unroll
          for (int n = 0; n < kWarpColumns / 8; ++n) {
            mma_16x8x16<kFormat == Format::kBf16>(sums[m][n], a, b[n / 2][n % 2],
                                                  b[n / 2][2 + n % 2]);
          }
        }
      }
    }
    __syncthreads();
  }

  // Whether the term has any steps here.
  __device__ __forceinline__ bool add(const LowRank& term) {
    const LowRank::Steps steps = term.steps(corner.column, kTile);
    multiply<Format::kBf16>(term.a, term.b, steps.first * LowRank::kStepRanks,
                            steps.end * LowRank::kStepRanks);
    return steps.end > steps.first;
  }

  template <Format kFormat>
  __device__ __forceinline__ void write(const Epilogue& epilogue) {
#pragma unroll
    for (int m = 0; m < kWarpRows / 8; ++m) {
#pragma unroll
      for (int n = 0; n < kWarpColumns / 8; ++n) {
        const float* pair = &sums[m / 2][n][m % 2 * 2];
        store(&shared.sums[warp_row + 8 * m + lane / 4][warp_column + 8 * n + lane % 4 * 2],
              float2{pair[0], pair[1]});
      }
    }
    __syncthreads();

    constexpr int kAcross = kTile / ColumnWriter::kColumns;
    const int column = threadIdx.x % kAcross * ColumnWriter::kColumns;
    ColumnWriter writer(epilogue, corner.column + column, corner.row + kTile);
    for (int row = threadIdx.x / kAcross; row < kTile; row += kThreads / kAcross) {
      writer.write<kFormat>(corner.row + row, load<ColumnWriter::Values>(&shared.sums[row][column]),
                            writer.fetch(corner.row + row));
    }
  }

  Shared& shared;
  TileOrder::Corner corner;
  int lane = threadIdx.x % kWarp, warp = threadIdx.x / kWarp;
  int warp_row = warp / 4 * kWarpRows, warp_column = warp % 4 * kWarpColumns;
  float sums[kWarpRows / 16][kWarpColumns / 8][4] = {};
};

template <Format kFormat>
__global__ __launch_bounds__(kThreads,
                             2) void gemm_portable_kernel(const __grid_constant__ Gemm gemm,
                                                          const TileOrder order) {
  Tile tile{*dynamic_shared<Shared>(), order[blockIdx.x]};
  tile.multiply<kFormat>(gemm.a, gemm.b, 0, gemm.a.columns);
  tile.add(gemm.low_rank);
  tile.write<kFormat>(gemm.epilogue);
}

// Few blocks take many tiles each, so that a launch with nothing to add ends at once.
__global__ __launch_bounds__(kThreads) void gemm_low_rank_kernel(const __grid_constant__ Gemm gemm,
                                                                 const TileOrder order) {
  Shared& shared = *dynamic_shared<Shared>();
  if (gemm.low_rank.steps(0, gemm.b.rows).end == 0) return;
  for (int index = blockIdx.x; index < order.count(); index += gridDim.x) {
    Tile tile{shared, order[index]};
    if (tile.add(gemm.low_rank)) tile.write<Format::kBf16>(gemm.epilogue);
    __syncthreads();
  }
}

}  // namespace

void gemm_portable(const Gemm& gemm, const Gpu&, Stream stream) {
  const auto kernel = gemm.a.format == Format::kBf16   ? gemm_portable_kernel<Format::kBf16>
                      : gemm.a.format == Format::kE4m3 ? gemm_portable_kernel<Format::kE4m3>
                                                       : gemm_portable_kernel<Format::kNvfp4>;
  const TileOrder order(gemm, kTile, kTile);
  launch_kernel(kernel, order.count(), kThreads, sizeof(Shared), stream, gemm, order);
}

void gemm_low_rank(const Gemm& gemm, const Gpu& gpu, Stream stream) {
  const TileOrder order(gemm, kTile, kTile);
  const int blocks = resident_blocks(gemm_low_rank_kernel, kThreads, sizeof(Shared), gpu);
  launch_kernel(gemm_low_rank_kernel, blocks, kThreads, sizeof(Shared), stream, gemm, order);
}

}  // namespace thor_trt
