// TMA descriptors, made without linking to the driver.
#pragma once

#include <cuda.h>

#include "core/cuda_check.cuh"
#include "device/matrix.h"

namespace thor_trt {

constexpr int kSwizzledRowBytes = 128;

// Boxes of `box_rows` by 128 bytes, swizzled, with zeros past the matrix's edges.
inline CUtensorMap make_tensor_map(const Matrix& matrix, uint32_t box_rows) {
  static const auto encode = [] {
    void* function = nullptr;
    check_cuda(cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, 12000,
                                                cudaEnableDefault),
               "could not reach the driver");
    require(function, "the driver has no cuTensorMapEncodeTiled; upgrade it");
    return reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(function);
  }();
  const cuuint64_t sizes[] = {static_cast<cuuint64_t>(matrix.row_bytes()),
                              static_cast<cuuint64_t>(matrix.rows)};
  const cuuint32_t box[] = {kSwizzledRowBytes, box_rows}, steps[] = {1, 1};
  CUtensorMap map;
  const CUresult status =
      encode(&map, CU_TENSOR_MAP_DATA_TYPE_UINT8, 2, matrix.data, sizes, /*strides=*/sizes, box,
             steps, CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
             CU_TENSOR_MAP_L2_PROMOTION_L2_256B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  require(status == CUDA_SUCCESS, "the driver refused a tensor map with error ", status);
  return map;
}

}  // namespace thor_trt
