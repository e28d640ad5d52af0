// out = epilogue(a @ b.T + a low-rank term), with `a` and `b` in one format.
#pragma once

#include "core/op.h"
#include "device/base/matrix.h"

namespace thor_trt {

// Applied in this order. A null pointer leaves its step out.
struct Epilogue {
  const float* row_scales = nullptr;
  const float* global_scales = nullptr;  // Each for `columns_per_scale` output columns.
  int32_t columns_per_scale = 1;         // 1, or a multiple of 8.
  float factor = 1;
  const uint8_t* bias = nullptr;  // BF16.
  bool gelu = false;
  ModulationRow gate;
  const uint8_t* residual = nullptr;  // BF16, shaped as `out`.
  const float* out_scales = nullptr;  // One divisor per row, unless `out` is BF16.
  Matrix out;
};

constexpr int kWidestTile = 256;  // In output columns. Every tile's width divides it.

// A second product, a @ b.T in BF16, that joins the sums before the epilogue. Its depth is known
// only on the GPU. The output columns are equal parts, and each part has its own steps of depth.
struct LowRank {
  static constexpr int kStepRanks = 64;

  struct Steps {
    int first = 0, end = 0;
  };

  // Of the tile that starts at `column`.
  constexpr Steps steps(int column, int width) const {
    if (!first_steps) return {};
    const int last = (column + width < b.rows ? column + width : static_cast<int>(b.rows)) - 1;
    return {first_steps[column / part_columns], first_steps[last / part_columns + 1]};
  }

  Matrix a, b;
  int32_t* first_steps = nullptr;  // Of each part, and then the count of all. Null for no term.
  int32_t part_columns = 0;
};

struct Gemm {
  Matrix a, b;
  Epilogue epilogue;
  // Split-N: all rows meet one shard of `b` before the next is read, so that it stays in L2.
  int32_t shards = 1;
  LowRank low_rank{};
};

void gemm_portable(const Gemm& gemm, const Gpu& gpu, Stream stream);
// out = epilogue(the low-rank term alone), in BF16. Where it has no steps, nothing is written.
void gemm_low_rank(const Gemm& gemm, const Gpu& gpu, Stream stream);
void gemm_sm90(const Gemm& gemm, const Gpu& gpu, Stream stream);  // No NVFP4.

struct Sm110Variant {
  int32_t tactic;
  const char* name;
  int blocks;   // Of 128 rows each, which multiply as one.
  int columns;  // Weight rows in a tile.
};

// Each entry is a tactic of every op with a dense GEMM, compiled in *sm110_variant_<index>.cu. The
// first needs the least from L2, and the others waste less on few rows or columns.
inline constexpr Sm110Variant kSm110Variants[] = {
    {kSm110Tactic, "sm110", 2, 256},
    {11, "sm110_256x128", 2, 128},
    {12, "sm110_128x128", 1, 128},
};

template <int kVariant>
void gemm_sm110(const Gemm& gemm, const Gpu& gpu, Stream stream);

}  // namespace thor_trt
