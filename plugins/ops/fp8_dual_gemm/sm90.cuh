// out = activation(x @ gate.T) * (x @ up.T) on Hopper, in E4M3.
//
// A panel of weights is 64 gate rows and then the same 64 up rows. So one wgmma makes both
// products, and a panel of sums reaches the epilogue with all that it needs.
#pragma once

#include "device/gemm/gemm_sm90_pipeline.cuh"
#include "ops/fp8_dual_gemm/output.cuh"

namespace thor_trt::fp8_dual_gemm {

namespace pipeline = gemm_sm90_pipeline;

template <int kVariant>
struct DualProblem {
  static constexpr Format kFormat = Format::kE4m3;
  static constexpr int kRows = pipeline::kRows, kPanelOutputs = pipeline::kPanelColumns / 2;
  static constexpr int kCluster = kSm90Variants[kVariant].cluster;
  static constexpr int kPanels = kSm90Variants[kVariant].columns / kPanelOutputs;
  static constexpr int kStages = kSm90Variants[kVariant].stages;

  explicit DualProblem(const DualGemm& gemm)
      : a(make_tensor_map(gemm.x, kRows)),
        gate_weight(make_tensor_map(gemm.gate.weight, kPanelOutputs)),
        up_weight(make_tensor_map(gemm.up.weight, kPanelOutputs)),
        args(gemm),
        order(tile_order(gemm, kCluster * kRows, kPanels * kPanelOutputs)),
        depth_steps(ceil_div(gemm.x.columns, kSwizzledRowBytes)) {}

  __device__ void load_panel(pipeline::Panel& target, int column, int panel, int depth,
                             Barrier& full) const {
    const int first = column + panel * kPanelOutputs;
    load_box<kCluster>(target, gate_weight, first, depth, full);
    load_box<kCluster>(target[kPanelOutputs], up_weight, first, depth, full);
  }

  template <class AwaitSums>
  __device__ void write_panel(AwaitSums await_sums, int tile_row, int tile_column,
                              int panel) const {
    constexpr int kAcross = kPanelOutputs / kChunkValues;
    constexpr int kRowStep = pipeline::kEpilogueWarps * kWarp / kAcross;
    const int chunk = threadIdx.x % kAcross, first_row = threadIdx.x % kWarpgroup / kAcross;
    const int column = tile_column + panel * kPanelOutputs + chunk * kChunkValues;
    const int last_row = args.x.rows - 1;
    const float factor = output_factor(args);
    const ChunkScales gate(args.gate, column), up(args.up, column);
    float next_scale = args.row_scales[min(tile_row + first_row, last_row)];
    pipeline::PanelSums& sums = await_sums();
#pragma unroll 1
    for (int row = first_row; row < kRows; row += kRowStep) {
      const float scale = next_scale * args.weight_unit;
      next_scale = args.row_scales[min(tile_row + row + kRowStep, last_row)];
      const auto y = gated(args, gate(unpack_bf16(sums(row, chunk)), scale),
                           up(unpack_bf16(sums(row, kAcross + chunk)), scale));
      store_output(args, tile_row + row, column, y, factor);
    }
  }

  CUtensorMap a, gate_weight, up_weight;
  DualGemm args;
  TileOrder order;
  int depth_steps;
};

template <int kVariant>
void dual_gemm_sm90(const DualGemm& args, const Gpu& gpu, Stream stream) {
  pipeline::launch(DualProblem<kVariant>(args), gpu, stream);
}

}  // namespace thor_trt::fp8_dual_gemm
