// The part of cuBLASLt's C interface that we use. It is declared here and found with dlopen, so
// that the library builds and loads without cuBLAS. A test compares the numbers with cublasLt.h.
#pragma once

#include <cstddef>
#include <cstdint>

namespace thor_trt::cublaslt {

enum Constant : int32_t {
  CUBLAS_STATUS_SUCCESS = 0,
  CUBLAS_STATUS_INVALID_VALUE = 7,
  CUBLAS_STATUS_ARCH_MISMATCH = 8,
  CUBLAS_STATUS_NOT_SUPPORTED = 15,
  CUBLAS_OP_T = 1,
  CUBLAS_COMPUTE_32F = 68,
  CUDA_R_32F = 0,
  CUDA_R_16BF = 14,
  CUDA_R_8F_E4M3 = 28,
  CUDA_R_4F_E2M1 = 33,
  CUBLASLT_MATMUL_DESC_POINTER_MODE = 2,
  CUBLASLT_MATMUL_DESC_TRANSA = 3,
  CUBLASLT_MATMUL_DESC_EPILOGUE = 7,
  CUBLASLT_MATMUL_DESC_BIAS_POINTER = 8,
  CUBLASLT_MATMUL_DESC_A_SCALE_POINTER = 17,
  CUBLASLT_MATMUL_DESC_B_SCALE_POINTER = 18,
  CUBLASLT_MATMUL_DESC_A_SCALE_MODE = 31,
  CUBLASLT_MATMUL_DESC_B_SCALE_MODE = 32,
  CUBLASLT_MATMUL_MATRIX_SCALE_VEC16_UE4M3 = 1,
  CUBLASLT_POINTER_MODE_DEVICE = 1,
  CUBLASLT_EPILOGUE_DEFAULT = 1,
  CUBLASLT_EPILOGUE_BIAS = 4,
  CUBLASLT_EPILOGUE_GELU = 32,
  CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES = 1,
  CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK = 3,
  CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES = 5,
  CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES = 6,
  CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES = 7,
  CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES = 8,
  CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE = 2,
};

struct Algorithm {
  uint64_t data[8];
};

struct HeuristicResult {
  Algorithm algorithm;
  size_t workspace_bytes;
  int32_t status;
  float waves;
  int32_t reserved[4];
};

// Each function is cublasLt<Name>, and returns a status.
struct Api {
  using Object = void*;
  using SetAttribute = int(Object, int32_t attribute, const void* value, size_t bytes);

  int (*Create)(Object* handle);
  size_t (*GetVersion)();
  int (*MatmulDescCreate)(Object*, int32_t compute_type, int32_t scale_type);
  SetAttribute* MatmulDescSetAttribute;
  int (*MatmulDescDestroy)(Object);
  int (*MatrixLayoutCreate)(Object*, int32_t type, uint64_t rows, uint64_t columns, int64_t pitch);
  int (*MatrixLayoutDestroy)(Object);
  int (*MatmulPreferenceCreate)(Object*);
  SetAttribute* MatmulPreferenceSetAttribute;
  int (*MatmulPreferenceDestroy)(Object);
  int (*MatmulAlgoGetHeuristic)(Object handle, Object operation, Object a, Object b, Object c,
                                Object d, Object preference, int most, HeuristicResult*,
                                int* found);
  int (*MatmulAlgoCheck)(Object handle, Object operation, Object a, Object b, Object c, Object d,
                         const Algorithm*, HeuristicResult*);
  int (*Matmul)(Object handle, Object operation, const void* alpha, const void* a, Object a_layout,
                const void* b, Object b_layout, const void* beta, const void* c, Object c_layout,
                void* d, Object d_layout, const Algorithm*, void* workspace, size_t workspace_bytes,
                void* stream);

  Object handle;
};

// With a handle for the current GPU, which lasts as long as the process. Throws Error with the
// reason if cuBLASLt cannot be loaded.
const Api& api();

void check_status(int status, const char* function);

}  // namespace thor_trt::cublaslt
