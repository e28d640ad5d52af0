// The routed experts of a prefill as grouped GEMMs on tcgen05, in NVFP4 or E4M3.
//
// Rows are sorted by expert with no padding. A tile multiplies an aligned block of 128 rows, as the
// block scales demand, by one of the experts in it, and stores only that expert's rows. The wasted
// products are free: reading the weights sets the pace.
#include "device/gemm/gemm_sm110_pipeline.cuh"
#include "device/gemv/chunk_scales.cuh"
#include "device/gemv/weight_strip.cuh"
#include "ops/fused_moe/fused_moe.h"

namespace thor_trt::fused_moe {
namespace {

using namespace gemm_sm110_pipeline;
static_assert(kAlignedTileRows == kRows);

struct Corner {
  int row, column;
  Tile tile;
};

struct GroupedOrder {
  const Tile* tiles;
  const int32_t* tile_count;
  int across, tile_outputs;

  __device__ int count() const { return *tile_count * across; }
  __device__ Corner operator[](int index) const {
    const Tile tile = tiles[index / across];
    return {tile.first_row / kRows * kRows, index % across * tile_outputs, tile};
  }
};

// Gate and up with their activation if `kGated`, and otherwise down.
template <Format kFormatValue, bool kGatedValue>
struct GroupedProblem {
  static constexpr Format kFormat = kFormatValue;
  static constexpr bool kGated = kGatedValue;
  static constexpr int kBlocks = 1, kColumns = 256, kParts = 1 + kGated;

  GroupedProblem(const Moe& moe, const Sorted& sorted, const QuantisedRows& rows)
      : a(rows.matrix, kRows),
        weight((kGated ? moe.routed.gate_up : moe.routed.down).weight, kColumns / 2),
        projection(kGated ? moe.routed.gate_up : moe.routed.down),
        row_scales(rows.scales),
        out(kGated ? moe.routed.hidden : sorted.outputs),
        outputs(kGated ? moe.routed.width() : moe.x.columns),
        order{sorted.tiles + shared_tiles(moe.x.rows), sorted.routed_tiles,
              ceil_div(outputs, kColumns / kParts), kColumns / kParts},
        depth_steps(static_cast<int>(ceil_div(rows.matrix.row_bytes(), kSwizzledRowBytes))) {}

  __device__ int first_weight_row(const Corner& corner) const {
    return corner.tile.expert * kParts * outputs;
  }
  __device__ const Operand& b(int) const { return weight; }
  __device__ int b_row(const Corner& corner, int half) const {
    return first_weight_row(corner) + corner.column + half * (kGated ? outputs : kColumns / 2);
  }
  __device__ void prefetch(const Corner&, int) const {}

  class Writer {
   public:
    __device__ Writer(const GroupedProblem& problem, const Corner& corner, int row, int column)
        : first_(problem.projection, problem.first_weight_row(corner) + column),
          up_(problem.projection,
              problem.first_weight_row(corner) + kGated * problem.outputs + column) {
#pragma unroll
      for (int i = 0; i < kPatchRows; ++i, row += kPatchRowStep) {
        const uint32_t place = row - corner.tile.first_row;
        if (place >= corner.tile.rows || column >= problem.outputs) continue;
        targets_[i] = problem.out + 2 * (int64_t{row} * problem.outputs + column);
        scales_[i] = problem.row_scales[row];
      }
    }

    __device__ void operator()(const Patch (&sums)[kParts]) const {
#pragma unroll
      for (int i = 0; i < kPatchRows; ++i) {
        if (!targets_[i]) continue;
        auto y = first_(sums[0][i], scales_[i]);
        if constexpr (kGated) {
          const auto up = up_(sums[1][i], scales_[i]);
#pragma unroll
          for (int j = 0; j < kPatchColumns; ++j) y[j] = activate(Activation::kSilu, y[j]) * up[j];
        }
        store(targets_[i], pack_bf16<kPatchColumns>(y.items));
      }
    }

   private:
    ChunkScales first_, up_;
    uint8_t* targets_[kPatchRows] = {};
    float scales_[kPatchRows] = {};
  };

  Operand a, weight;
  Projection projection;
  const float* row_scales;
  uint8_t* out;
  int outputs;  // Of one expert.
  GroupedOrder order;
  int depth_steps;
};

template <bool kGated>
void multiply(const Moe& moe, const Sorted& sorted, const QuantisedRows& rows, const Gpu& gpu,
              Stream stream) {
  const auto run = [&](const auto& problem) {
    launch(problem, most_tiles(moe.x.rows, moe.top_k, moe.router.rows) * problem.order.across, gpu,
           stream);
  };
  rows.matrix.format == Format::kNvfp4
      ? run(GroupedProblem<Format::kNvfp4, kGated>(moe, sorted, rows))
      : run(GroupedProblem<Format::kE4m3, kGated>(moe, sorted, rows));
}

}  // namespace

void gate_up_sm110(const Moe& moe, const Sorted& sorted, const QuantisedRows& rows, const Gpu& gpu,
                   Stream stream) {
  multiply<true>(moe, sorted, rows, gpu, stream);
}

void down_sm110(const Moe& moe, const Sorted& sorted, const QuantisedRows& rows, const Gpu& gpu,
                Stream stream) {
  multiply<false>(moe, sorted, rows, gpu, stream);
}

}  // namespace thor_trt::fused_moe
