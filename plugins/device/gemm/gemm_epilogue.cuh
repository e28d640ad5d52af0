// Turns a tile of sums into output, for every GEMM core.
#pragma once

#include "device/base/launch.cuh"
#include "device/base/numbers.cuh"
#include "device/gemm/gemm.h"

namespace thor_trt {

// The sums hold a low-rank term divided by this, so a matrix of zeros must not have a scale of 0.
__device__ inline float usable_global_scale(float scale) {
  constexpr float kSmallest = 0x1p-60f;
  return fabsf(scale) < kSmallest ? kSmallest : scale;
}

// One thread's eight columns of a tile. Neighbouring lanes must hold neighbouring columns.
class ColumnWriter {
 public:
  static constexpr int kColumns = 8;
  using Values = Floats<kColumns>;

  // What a row needs from global memory. Fetching several first hides their latency.
  struct RowInputs {
    Words<kColumns / 2> residual;
    float scale, out_scale;
  };

  // Rows from `end_row` on are skipped, as is all that lies outside the output.
  __device__ ColumnWriter(const Epilogue& epilogue, int column, int end_row)
      : epilogue_(epilogue), column_(column) {
    rows_ = column < epilogue.out.columns ? min(end_row, static_cast<int>(epilogue.out.rows)) : 0;
    if (!rows_) return;
    if (epilogue.global_scales && epilogue.columns_per_scale == 1) {
      factors_ = load<Values>(epilogue.global_scales + column);
#pragma unroll
      for (float& factor : factors_.items) factor = usable_global_scale(factor);
    } else {
      const float factor =
          epilogue.global_scales ? epilogue.global_scales[column / epilogue.columns_per_scale] : 1;
#pragma unroll
      for (int i = 0; i < kColumns; ++i) factors_[i] = usable_global_scale(factor);
    }
    if (epilogue.bias) bias_ = unpack_bf16(load<Words<kColumns / 2>>(epilogue.bias + 2 * column));
  }

  __device__ RowInputs fetch(int row) const {
    RowInputs inputs{{}, 1, 1};
    if (row >= rows_) return inputs;
    if (epilogue_.residual) {
      inputs.residual = load<Words<kColumns / 2>>(epilogue_.residual + 2 * element(row));
    }
    if (epilogue_.row_scales) inputs.scale = epilogue_.row_scales[row];
    if (epilogue_.out_scales) inputs.out_scale = epilogue_.out_scales[row];
    return inputs;
  }

  // Rows must come in ascending order. The output is in BF16, E4M3 or `kOperands`, and in BF16
  // if they are.
  template <Format kOperands, Fp4Rounding kRounding = Fp4Rounding::kSoftware>
  __device__ void write(int row, Values y, const RowInputs& inputs) {
    if (row >= rows_) return;
    const float scale = inputs.scale * epilogue_.factor;
#pragma unroll
    for (int i = 0; i < kColumns; ++i) y[i] = fmaf(y[i] * scale, factors_[i], bias_[i]);
    if (epilogue_.gelu) {
#pragma unroll
      for (int i = 0; i < kColumns; ++i) y[i] = gelu(y[i]);
    }
    if (epilogue_.residual) {
      if (epilogue_.gate.table && row >= gate_end_) load_gate(row);
      const Values residual = unpack_bf16(inputs.residual);
#pragma unroll
      for (int i = 0; i < kColumns; ++i) y[i] = fmaf(y[i], gate_[i], residual[i]);
    }

    const Matrix& out = epilogue_.out;
    if (kOperands == Format::kBf16 || out.format == Format::kBf16) {
      store(out.data + 2 * element(row), pack_bf16<kColumns>(y.items));
    } else if (kOperands == Format::kE4m3 || out.format == Format::kE4m3) {
      store(out.data + element(row), pack_e4m3<kColumns>(y.items, reciprocal(inputs.out_scale)));
    } else if constexpr (kOperands == Format::kNvfp4) {
      const unsigned pair = 3u << (threadIdx.x % kWarp & ~1);
      const float largest = largest_magnitude<kColumns>(y.items);
      const Nvfp4Block block(max_or_nan(largest, __shfl_xor_sync(pair, largest, 1)),
                             reciprocal(inputs.out_scale));
      store(out.data + element(row) / 2, block.pack<kColumns, kRounding>(y.items));
      if (column_ % kNvfp4Block == 0) block_scale(out, row, column_) = block.scale();
    }
  }

 private:
  __device__ int64_t element(int row) const {
    return int64_t{row} * epilogue_.out.columns + column_;
  }

  __device__ void load_gate(int row) {
    const int rows_per_group = epilogue_.gate.rows_per_group, group = row / rows_per_group;
    gate_ = load_modulation<kColumns>(epilogue_.gate, group, column_);
    gate_end_ = (group + 1) * rows_per_group;
  }

  const Epilogue& epilogue_;
  int column_, rows_;
  Values factors_{}, bias_{}, gate_{1, 1, 1, 1, 1, 1, 1, 1};
  int gate_end_ = 0;
};

}  // namespace thor_trt
