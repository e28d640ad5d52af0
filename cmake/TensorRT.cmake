# Defines thor_trt_tensorrt_headers if TENSORRT_ROOT or the system has them.
if(NOT TENSORRT_ROOT)
  set(TENSORRT_ROOT "$ENV{TENSORRT_ROOT}")
endif()

if(TENSORRT_ROOT)
  find_path(tensorrt_include NvInfer.h PATHS "${TENSORRT_ROOT}/include" "${TENSORRT_ROOT}"
    NO_DEFAULT_PATH NO_CACHE)
  if(NOT tensorrt_include)
    message(FATAL_ERROR "TENSORRT_ROOT is '${TENSORRT_ROOT}', which has no include/NvInfer.h.")
  endif()
else()
  find_path(tensorrt_include NvInfer.h NO_CACHE)
endif()

if(tensorrt_include)
  add_library(thor_trt_tensorrt_headers INTERFACE)
  # TensorRT's headers include the CUDA runtime's.
  find_path(cuda_include cuda_runtime_api.h HINTS ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES}
    "$ENV{CUDA_HOME}/include" PATHS /usr/local/cuda/include NO_CACHE REQUIRED)
  target_include_directories(thor_trt_tensorrt_headers SYSTEM INTERFACE
    "${tensorrt_include}" "${cuda_include}")
elseif(EXISTS /etc/nv_tegra_release)
  message(FATAL_ERROR "TensorRT's headers are missing: apt install libnvinfer-headers-dev, "
    "or set TENSORRT_ROOT.")
else()
  message(STATUS "No TensorRT headers: not building libthor_trt_plugins.so. Set TENSORRT_ROOT.")
endif()
