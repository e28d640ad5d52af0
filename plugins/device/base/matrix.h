// The operands of a matrix product, in each number format.
#pragma once

#include <cstdint>

#include "core/tensor.h"

namespace thor_trt {

enum class Format { kBf16, kE4m3, kNvfp4 };

constexpr int kNvfp4Block = 16;
constexpr int kScaleTileRows = 128;
constexpr int kScaleTileColumns = 4;

constexpr int element_bits(Format format) {
  return format == Format::kBf16 ? 16 : format == Format::kE4m3 ? 8 : 4;
}

// Dense and row-major.
struct Matrix {
  Format format = Format::kBf16;
  int64_t rows = 0;
  int32_t columns = 0;
  uint8_t* data = nullptr;
  uint8_t* block_scales = nullptr;  // NVFP4 only: E4M3, in swizzled tiles of 128x4.

  constexpr int64_t row_bytes() const { return int64_t{columns} * element_bits(format) / 8; }
  constexpr int64_t block_scale_bytes() const {
    return format == Format::kNvfp4 ? round_up(rows, kScaleTileRows) * columns / kNvfp4Block : 0;
  }
};

// One value per column and group of rows: table[column] + values[group * group_stride + column].
struct ModulationRow {
  const float* table = nullptr;
  const float* values = nullptr;
  int64_t group_stride = 0;
  int64_t rows_per_group = 0;
};

}  // namespace thor_trt
