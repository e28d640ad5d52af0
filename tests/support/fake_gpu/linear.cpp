#include "core/error.h"
#include "device/gemm/gemm.h"
#include "device/gemm/gemm_one_wave.h"
#include "device/gemm/low_rank.h"
#include "device/gemm/tile_order.h"
#include "device/quantise/quantise.h"
#include "fake_gpu.h"
#include "ops/fused_linear/cublaslt/cublaslt_steps.h"

namespace thor_trt {
namespace {

using namespace fake_gpu;

void read_matrix(const Matrix& matrix) {
  read(matrix.data, matrix.rows * matrix.row_bytes());
  read(matrix.block_scales, matrix.block_scale_bytes());
}

void write_matrix(const Matrix& matrix) {
  write(matrix.data, matrix.rows * matrix.row_bytes());
  write(matrix.block_scales, matrix.block_scale_bytes());
}

void read_modulation(const ModulationRow& row, const Matrix& matrix) {
  if (!row.table) return;
  read(row.table, 4 * matrix.columns);
  const int64_t last_group = (matrix.rows - 1) / row.rows_per_group;
  read(row.values, 4 * (last_group * row.group_stride + matrix.columns),
       4 * (last_group + 1) * matrix.columns);
}

void finish(const Epilogue& epilogue) {
  const Matrix& out = epilogue.out;
  read(epilogue.global_scales, 4 * out.columns / epilogue.columns_per_scale);
  read(epilogue.bias, 2 * out.columns);
  read_modulation(epilogue.gate, out);
  read(epilogue.residual, 2 * out.rows * out.columns);
  read(epilogue.out_scales, 4 * out.rows);
  write_matrix(out);
}

// The ranks are data, which nothing here reads. So the ranges are checked, and count as at rank 0.
void read_low_rank(const Gemm& gemm) {
  const LowRank& term = gemm.low_rank;
  if (!term.first_steps) return;
  require(
      term.a.rows == gemm.a.rows && term.b.rows == gemm.b.rows && term.a.columns == term.b.columns,
      "the low-rank operands disagree");
  read(term.first_steps, 4 * (gemm.b.rows / term.part_columns + 1), 0);
  for (const Matrix& x : {term.a, term.b}) read(x.data, x.rows * x.row_bytes(), 0);
}

void multiply(const Gemm& gemm, int tile_columns) {
  count_launch();
  const Epilogue& epilogue = gemm.epilogue;
  const Matrix& out = epilogue.out;
  require(gemm.a.format == gemm.b.format && gemm.a.columns == gemm.b.columns &&
              out.rows == gemm.a.rows && out.columns == gemm.b.rows && gemm.shards > 0,
          "the GEMM's operands disagree");
  for (int left = TileOrder(gemm, 1, tile_columns).shards(); left > 0; --left) {
    read_matrix(gemm.a);
    read(epilogue.row_scales, 4 * out.rows);
  }
  read_matrix(gemm.b);
  read_low_rank(gemm);
  finish(epilogue);
}

}  // namespace

void quantise_rows(const QuantiseRows& args, const Gpu&, Stream) {
  count_launch();
  read(args.source_rows, 4 * args.out.rows);
  const int64_t row_bytes = 2 * args.out.columns;
  read(args.x, (args.source_rows ? 1 : args.out.rows) * row_bytes, args.out.rows * row_bytes);
  read(args.norm.weight, 4 * args.out.columns);
  read(args.norm.bias, 4 * args.out.columns);
  read_modulation(args.norm.scale, args.out);
  read_modulation(args.norm.shift, args.out);
  read(args.bound, 4);
  read(args.hidden_bound, 8);
  write_matrix(args.out);
  write(args.row_scales, 4 * args.out.rows);
  write(args.hidden_scales, 4 * args.out.rows);
}

void widen_nvfp4(const Matrix& nvfp4, const Matrix& e4m3, Stream) {
  count_launch();
  read_matrix(nvfp4);
  write_matrix(e4m3);
}

void gemm_portable(const Gemm& gemm, const Gpu&, Stream) { multiply(gemm, 128); }

void prepare_low_rank(const Lora& lora, const Gemm& gemm, const Gpu&, Stream) {
  count_launch();
  const LowRank& term = gemm.low_rank;
  require(term.a.columns == lora.parts * kMaxLoraRank, "the largest rank has no room");
  read(lora.entries, 8 * lora.parts);
  read(lora.factors, 2 * lora.factor_count, 0);
  write(term.first_steps, 4 * (lora.parts + 1), 0);
  for (const Matrix& x : {term.a, term.b}) write(x.data, x.rows * x.row_bytes(), 0);
}

void gemm_low_rank(const Gemm& gemm, const Gpu&, Stream) {
  count_launch();
  read_low_rank(gemm);
}

void cublaslt::finish_sums(const Epilogue& epilogue, Stream) {
  count_launch();
  read_matrix(epilogue.out);
  read(epilogue.row_scales, 4 * epilogue.out.rows);
  finish(epilogue);
}

void gemm_sm90(const Gemm& gemm, const Gpu& gpu, Stream) {
  require(gpu.capability == 90 && gemm.a.format != Format::kNvfp4, "Hopper's GEMM cannot run this");
  multiply(gemm, 256);
}

void gemm_fitted_sm90(const Gemm& gemm, const Gpu& gpu, Stream stream) {
  gemm_sm90(gemm, gpu, stream);
}

void quantise_rows_sm110(const QuantiseRows& args, const Gpu& gpu, Stream stream) {
  require(gpu.capability == 110, "Thor's quantiser cannot run here");
  quantise_rows(args, gpu, stream);
}

template <int kVariant>
void gemm_sm110(const Gemm& gemm, const Gpu& gpu, Stream) {
  require(gpu.capability == 110, "Thor's GEMM cannot run here");
  multiply(gemm, kSm110Variants[kVariant].columns);
}

template void gemm_sm110<0>(const Gemm&, const Gpu&, Stream);
template void gemm_sm110<1>(const Gemm&, const Gpu&, Stream);
template void gemm_sm110<2>(const Gemm&, const Gpu&, Stream);

}  // namespace thor_trt
