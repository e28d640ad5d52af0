// TensorRT's binary interface changes with its major version, so loaders ask for this first.
#include <NvInferRuntime.h>

extern "C" [[gnu::visibility("default")]] int32_t thor_trt_tensorrt_major() noexcept {
  return NV_TENSORRT_MAJOR;
}
