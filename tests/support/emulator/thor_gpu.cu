// Replaces core/gpu.cu in the emulated library.
#include <cstdlib>

#include "core/gpu.h"

extern "C" int thor_trt_internal_is_emulated() { return 1; }

namespace thor_trt {

Gpu current_gpu() {
  // For benchmarks/traffic.py: Hopper's own tactics, on Thor's few SMs.
  if (const char* l2_bytes = std::getenv("THOR_TRT_TEST_SMALL_HOPPER_L2")) {
    return {90, 20, std::atoll(l2_bytes), true};
  }
  return {110, 20, 32 << 20, true};
}

}  // namespace thor_trt
