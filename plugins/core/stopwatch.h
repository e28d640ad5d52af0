// Times work on the GPU. It includes no CUDA header.
#pragma once

#include <functional>

#include "core/gpu.h"

namespace thor_trt {

bool is_capturing(Stream stream);

// The milliseconds taken by what `enqueue` puts on `stream`. It waits for that work.
float time_on_gpu(const std::function<void()>& enqueue, Stream stream);

}  // namespace thor_trt
