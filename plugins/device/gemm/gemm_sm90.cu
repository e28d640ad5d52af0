// out = epilogue(a @ b.T) on Hopper, in BF16 or E4M3. Pairs of blocks take 256x256 tiles.
#include "device/gemm/gemm_epilogue.cuh"
#include "device/gemm/gemm_sm90_pipeline.cuh"

namespace thor_trt {
namespace {

using namespace gemm_sm90_pipeline;

template <Format kFormatValue>
struct LinearProblem {
  static constexpr Format kFormat = kFormatValue;
  static constexpr int kCluster = 2, kPanels = 2, kStages = 4;

  explicit LinearProblem(const Gemm& gemm)
      : a(make_tensor_map(gemm.a, kRows)),
        b(make_tensor_map(gemm.b, kPanelColumns)),
        low_rank(gemm.low_rank, kRows, kPanelColumns),
        epilogue(gemm.epilogue),
        order(gemm, kCluster * kRows, kPanels * kPanelColumns),
        depth_steps(static_cast<int>(ceil_div(gemm.a.row_bytes(), kSwizzledRowBytes))) {}

  __device__ void load_panel(Panel& target, int column, int panel, int depth, Barrier& full) const {
    load_box<kCluster>(target, b, column + panel * kPanelColumns, depth, full);
  }

  template <class AwaitSums>
  __device__ void write_panel(AwaitSums await_sums, int tile_row, int column, int panel) const {
    constexpr int kRowStep = kEpilogueWarps * kWarp / kPanelChunks, kBatch = 4;
    const int chunk = threadIdx.x % kPanelChunks,
              first_row = threadIdx.x % kWarpgroup / kPanelChunks;
    ColumnWriter writer(epilogue, column + panel * kPanelColumns + chunk * ColumnWriter::kColumns,
                        tile_row + kRows);
    // A whole batch is fetched ahead: to wait for one load is to wait for all that follow it.
    const auto fetch = [&](int batch) {
      Vector<ColumnWriter::RowInputs, kBatch> inputs;
#pragma unroll
      for (int i = 0; i < kBatch; ++i) inputs[i] = writer.fetch(tile_row + batch + i * kRowStep);
      return inputs;
    };
    auto next = fetch(first_row);
    PanelSums& panel_sums = await_sums();
#pragma unroll 1
    for (int batch = first_row; batch < kRows; batch += kBatch * kRowStep) {
      const auto inputs = next;
      next = fetch(batch + kBatch * kRowStep);
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        const int row = batch + i * kRowStep;
        const Words<4> sums = panel_sums(row % kRows, chunk);
        writer.write<kFormat>(tile_row + row, unpack_bf16(sums), inputs[i]);
      }
    }
  }

  CUtensorMap a, b;
  LowRankOperands low_rank;
  Epilogue epilogue;
  TileOrder order;
  int depth_steps;
};

}  // namespace

void gemm_sm90(const Gemm& gemm, const Gpu& gpu, Stream stream) {
  gemm.a.format == Format::kBf16 ? launch(LinearProblem<Format::kBf16>(gemm), gpu, stream)
                                 : launch(LinearProblem<Format::kE4m3>(gemm), gpu, stream);
}

}  // namespace thor_trt
