// out = activation(x @ gate.T) * (x @ up.T) on Thor, in E4M3 or NVFP4.
//
// A tile's weights are gate rows and then the same up rows, so one product makes both. NVFP4's
// scales come in tiles of 128 rows, so in that format each half has 128 in every variant.
#pragma once

#include "device/gemm/gemm_sm110_pipeline.cuh"
#include "ops/fp8_dual_gemm/output.cuh"

namespace thor_trt::fp8_dual_gemm {

namespace pipeline = gemm_sm110_pipeline;

template <Format kFormatValue, int kVariant>
struct Sm110Problem {
  static constexpr Format kFormat = kFormatValue;
  static constexpr int kBlocks = kSm110Variants[kVariant].blocks;
  static constexpr int kColumns =
      kFormat == Format::kNvfp4 ? 2 * kScaleTileRows : kSm110Variants[kVariant].columns;
  static constexpr bool kGated = true;

  explicit Sm110Problem(const DualGemm& gemm)
      : a(gemm.x, pipeline::kRows),
        weights{{gemm.gate.weight, kColumns / 2}, {gemm.up.weight, kColumns / 2}},
        args(gemm),
        order(tile_order(gemm, kBlocks * pipeline::kRows, kColumns / 2)),
        depth_steps(static_cast<int>(ceil_div(gemm.x.row_bytes(), kSwizzledRowBytes))) {}

  __device__ const pipeline::Operand& b(int half) const { return weights[half]; }
  __device__ int b_row(TileOrder::Corner corner, int) const { return corner.column; }
  __device__ void prefetch(TileOrder::Corner, int) const {}

  class Writer {
    static constexpr int kRows = pipeline::kPatchRows, kRowStep = pipeline::kPatchRowStep;

   public:
    __device__ Writer(const Sm110Problem& problem, TileOrder::Corner, int row, int column)
        : args_(problem.args),
          gate_(args_.gate, column),
          up_(args_.up, column),
          factor_(output_factor(args_)),
          row_(row),
          column_(column) {
      const int last_row = args_.x.rows - 1;
#pragma unroll
      for (int i = 0; i < kRows; ++i)
        scales_[i] = args_.row_scales[min(row + i * kRowStep, last_row)];
    }

    __device__ void operator()(const pipeline::Patch (&sums)[2]) const {
#pragma unroll
      for (int i = 0; i < kRows; ++i) {
        const auto y = gated(args_, gate_(sums[0][i], scales_[i]), up_(sums[1][i], scales_[i]));
        store_output(args_, row_ + i * kRowStep, column_, y, factor_);
      }
    }

   private:
    const DualGemm& args_;
    ChunkScales gate_, up_;
    float factor_, scales_[kRows];
    int row_, column_;
  };

  pipeline::Operand a, weights[2];
  DualGemm args;
  TileOrder order;
  int depth_steps;
};

template <int kVariant>
void dual_gemm_sm110(const DualGemm& args, const Gpu& gpu, Stream stream) {
  const auto run = [&](const auto& problem) {
    pipeline::launch(problem, problem.order.count(), gpu, stream);
  };
  args.x.format == Format::kNvfp4 ? run(Sm110Problem<Format::kNvfp4, kVariant>(args))
                                  : run(Sm110Problem<Format::kE4m3, kVariant>(args));
}

}  // namespace thor_trt::fp8_dual_gemm
