// TMA descriptors, made without linking to the driver.
#pragma once

#include <cuda.h>

#include "core/cuda_check.cuh"
#include "device/base/matrix.h"

namespace thor_trt {

constexpr int kSwizzledRowBytes = 128;

constexpr int kScaleMapUnitBytes = 8;  // A box has at most 256 units across.

// On Blackwell, drivers may set bit 85 of the descriptor for a tensor too small for it, and copies
// then fault now and again. Clearing it is the remedy in the release notes of driver 595.71.05.
// Drivers for CUDA 13.3 are reported to do it still, so no version is spared. Hopper ignores it.
inline void mend_small_tensor_map(CUtensorMap& map, cuuint64_t tensor_bytes) {
  constexpr cuuint64_t kLargeTensorBytes = 128 << 10;
  constexpr int kLargeTensorBit = 85, kWordBits = 64;
  if (tensor_bytes < kLargeTensorBytes) {
    map.opaque[kLargeTensorBit / kWordBits] &= ~(cuuint64_t{1} << kLargeTensorBit % kWordBits);
  }
}

// Of a dense tensor. Sizes go from the innermost axis, in units of 1 or 8 bytes, to the outermost.
// There are zeros past the edges. A box takes every `steps`th unit along each axis.
template <size_t kRank>
CUtensorMap encode_tensor_map(void* data, int unit_bytes, const cuuint64_t (&sizes)[kRank],
                              const cuuint32_t (&box)[kRank], CUtensorMapSwizzle swizzle,
                              const cuuint32_t (&steps)[5] = {1, 1, 1, 1, 1}) {
  static const auto encode = [] {
    void* function = nullptr;
    check_cuda(cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, 12000,
                                                cudaEnableDefault),
               "could not reach the driver");
    require(function, "the driver has no cuTensorMapEncodeTiled; upgrade it");
    return reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(function);
  }();
  cuuint64_t pitches[kRank];  // Of the next axis; the last is the whole tensor's bytes.
  for (size_t i = 0; i < kRank; ++i) pitches[i] = sizes[i] * (i ? pitches[i - 1] : unit_bytes);
  const auto type =
      unit_bytes == 1 ? CU_TENSOR_MAP_DATA_TYPE_UINT8 : CU_TENSOR_MAP_DATA_TYPE_UINT64;
  CUtensorMap map;
  const auto attempt = [&] {
    return encode(&map, type, kRank, data, sizes, pitches, box, steps,
                  CU_TENSOR_MAP_INTERLEAVE_NONE, swizzle, CU_TENSOR_MAP_L2_PROMOTION_L2_256B,
                  CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  };
  CUresult status = attempt();
  if (status == CUDA_ERROR_INVALID_CONTEXT) {
    // A new thread has none until the runtime needs one. Binding it always would replace a
    // caller's.
    int device = 0;
    check_cuda(cudaGetDevice(&device), "found no GPU");
    check_cuda(cudaSetDevice(device), "could not select the GPU");
    status = attempt();
  }
  require(status == CUDA_SUCCESS, "the driver refused a tensor map with error ", status);
  mend_small_tensor_map(map, pitches[kRank - 1]);
  return map;
}

// Boxes of `box_rows` by 128 bytes, swizzled.
inline CUtensorMap make_tensor_map(const Matrix& matrix, uint32_t box_rows) {
  return encode_tensor_map(matrix.data, 1,
                           {cuuint64_t(matrix.row_bytes()), cuuint64_t(matrix.rows)},
                           {kSwizzledRowBytes, box_rows}, CU_TENSOR_MAP_SWIZZLE_128B);
}

// NVFP4's scales as they are stored. A row of the map has those of 128 rows of the matrix.
inline CUtensorMap make_scale_map(const Matrix& matrix, uint32_t box_bytes) {
  const cuuint64_t rows = ceil_div(matrix.rows, kScaleTileRows);
  return encode_tensor_map(matrix.block_scales, kScaleMapUnitBytes,
                           {matrix.block_scale_bytes() / rows / kScaleMapUnitBytes, rows},
                           {box_bytes / kScaleMapUnitBytes, 1}, CU_TENSOR_MAP_SWIZZLE_NONE);
}

}  // namespace thor_trt
