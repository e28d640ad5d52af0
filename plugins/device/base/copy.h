// A copy between device buffers, in a stream's order.
#pragma once

#include "core/gpu.h"

namespace thor_trt {

// The addresses and the size are multiples of 16. It does nothing if the buffers are one.
void copy_unless_same(void* target, const void* source, int64_t bytes, const Gpu& gpu,
                      Stream stream);

}  // namespace thor_trt
