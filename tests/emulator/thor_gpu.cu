// Replaces core/gpu.cu in the emulated library.
#include "core/gpu.h"

extern "C" int thor_trt_internal_is_emulated() { return 1; }

namespace thor_trt {

Gpu current_gpu() { return {110, 20, 32 << 20, true}; }

}  // namespace thor_trt
