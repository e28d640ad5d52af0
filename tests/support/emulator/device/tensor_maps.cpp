// Stands between an emulated object and cuTensorMapEncodeTiled. Every such object carries a copy.
#include <cuda.h>
#include <cuda_runtime_api.h>

#include <algorithm>
#include <cstring>

#include "map_note.h"

namespace {

using emulator::MapNote;
constexpr cuuint32_t kMostDimensions = 5;
decltype(&cuTensorMapEncodeTiled) driver_encode;

// 0 for the padded formats, which are not emulated.
uint32_t element_bytes(CUtensorMapDataType type) {
  switch (type) {
    case CU_TENSOR_MAP_DATA_TYPE_16U4_ALIGN16B:
    case CU_TENSOR_MAP_DATA_TYPE_16U6_ALIGN16B:
      return 0;
    case CU_TENSOR_MAP_DATA_TYPE_UINT8:
      return 1;
    case CU_TENSOR_MAP_DATA_TYPE_UINT16:
    case CU_TENSOR_MAP_DATA_TYPE_FLOAT16:
    case CU_TENSOR_MAP_DATA_TYPE_BFLOAT16:
      return 2;
    case CU_TENSOR_MAP_DATA_TYPE_UINT64:
    case CU_TENSOR_MAP_DATA_TYPE_INT64:
    case CU_TENSOR_MAP_DATA_TYPE_FLOAT64:
      return 8;
    default:
      return 4;
  }
}

CUresult encode(CUtensorMap* map, CUtensorMapDataType type, cuuint32_t rank, void* data,
                const cuuint64_t* given_sizes, const cuuint64_t* strides,
                const cuuint32_t* given_box, const cuuint32_t* steps,
                CUtensorMapInterleave interleave, CUtensorMapSwizzle swizzle,
                CUtensorMapL2promotion promotion, CUtensorMapFloatOOBfill fill) {
  if (!rank || rank > kMostDimensions) return CUDA_ERROR_INVALID_VALUE;
  cuuint64_t sizes[kMostDimensions];
  cuuint32_t box[kMostDimensions];
  std::copy_n(given_sizes, rank, sizes);
  std::copy_n(given_box, rank, box);
  const bool packed_fp4 = type == CU_TENSOR_MAP_DATA_TYPE_16U4_ALIGN8B;
  if (packed_fp4) {
    if (sizes[0] % 2 || box[0] % 2 || box[0] > 256) return CUDA_ERROR_INVALID_VALUE;
    type = CU_TENSOR_MAP_DATA_TYPE_UINT8;
    sizes[0] /= 2;
    box[0] /= 2;
  }
  MapNote note{MapNote::kSignature, element_bytes(type) * box[0], packed_fp4};
  if (!note.box_bytes || interleave != CU_TENSOR_MAP_INTERLEAVE_NONE)
    return CUDA_ERROR_NOT_SUPPORTED;
  const CUresult status = driver_encode(map, type, rank, data, sizes, strides, box, steps,
                                        interleave, swizzle, promotion, fill);
  if (status != CUDA_SUCCESS) return status;
  for (cuuint32_t i = 1; i < rank; ++i) note.box_bytes *= (box[i] + steps[i] - 1) / steps[i];
  char* place = reinterpret_cast<char*>(map) + MapNote::kOffset;
  std::memcpy(place, &note, sizeof note);
  return CUDA_SUCCESS;
}

}  // namespace

// Replaces cudaGetDriverEntryPointByVersion.
extern "C" __attribute__((weak, visibility("hidden"))) cudaError_t
emulator_driver_entry_point(const char* name, void** function, unsigned version,
                            unsigned long long flags, cudaDriverEntryPointQueryResult* result) {
  const cudaError_t status =
      cudaGetDriverEntryPointByVersion(name, function, version, flags, result);
  if (status == cudaSuccess && *function && !std::strcmp(name, "cuTensorMapEncodeTiled")) {
    driver_encode = reinterpret_cast<decltype(driver_encode)>(*function);
    *function = reinterpret_cast<void*>(encode);
  }
  return status;
}
