// out = epilogue(a @ b.T) on Thor, in NVFP4, E4M3 or BF16.
#pragma once

#include "device/base/early_launch.cuh"
#include "device/gemm/gemm_epilogue.cuh"
#include "device/gemm/gemm_sm110_pipeline.cuh"

namespace thor_trt {
namespace gemm_sm110_pipeline {

template <Format kFormatValue, int kVariant>
struct LinearProblem {
  static constexpr Format kFormat = kFormatValue;
  static constexpr int kBlocks = kSm110Variants[kVariant].blocks;
  static constexpr int kColumns = kSm110Variants[kVariant].columns;
  static constexpr bool kGated = false;

  explicit LinearProblem(const Gemm& gemm)
      : a(gemm.a, kRows),
        weight(gemm.b, kColumns / 2),
        low_rank(gemm.low_rank, kRows, kColumns / 2),
        epilogue(gemm.epilogue),
        order(gemm, kBlocks * kRows, kColumns),
        depth_steps(static_cast<int>(ceil_div(gemm.a.row_bytes(), kSwizzledRowBytes))) {}

  __device__ const Operand& b(int) const { return weight; }
  __device__ int b_row(TileOrder::Corner corner, int half) const {
    return corner.column + half * kColumns / 2;
  }

  __device__ void prefetch(TileOrder::Corner corner, int row) const {
    const Matrix& out = epilogue.out;
    if (!epilogue.residual || row >= out.rows) return;
    prefetch_to_l2(epilogue.residual + 2 * (int64_t{row} * out.columns + corner.column),
                   2 * min(kColumns, out.columns - corner.column));
  }

  class Writer {
   public:
    __device__ Writer(const LinearProblem& problem, TileOrder::Corner, int row, int column)
        : columns_(problem.epilogue, column, row + kWarp), row_(row) {
#pragma unroll
      for (int i = 0; i < kPatchRows; ++i) inputs_[i] = columns_.fetch(row + i * kPatchRowStep);
    }

    __device__ void operator()(const Patch (&sums)[1]) {
#pragma unroll
      for (int i = 0; i < kPatchRows; ++i) {
        columns_.write<kFormat, Fp4Rounding::kHardware>(row_ + i * kPatchRowStep, sums[0][i],
                                                        inputs_[i]);
      }
    }

   private:
    ColumnWriter columns_;
    ColumnWriter::RowInputs inputs_[kPatchRows];
    int row_;
  };

  Operand a, weight;
  LowRankOperands low_rank;
  Epilogue epilogue;
  TileOrder order;
  int depth_steps;
};

}  // namespace gemm_sm110_pipeline

template <int kVariant>
void gemm_sm110(const Gemm& gemm, const Gpu& gpu, Stream stream) {
  using gemm_sm110_pipeline::LinearProblem;
  const auto run = [&](const auto& problem) {
    launch(problem, problem.order.count(), gpu, stream);
  };
  if (gemm.a.format == Format::kNvfp4) return run(LinearProblem<Format::kNvfp4, kVariant>(gemm));
  if (gemm.a.format == Format::kE4m3) return run(LinearProblem<Format::kE4m3, kVariant>(gemm));
  run(LinearProblem<Format::kBf16, kVariant>(gemm));
}

}  // namespace thor_trt
