// Stand-ins for the kernel launchers, so that all host code runs under sanitizers without a GPU.
// They compute nothing: each reads and writes the byte ranges that its kernel would.
#pragma once

#include <cstdint>

namespace thor_trt::fake_gpu {

void count_launch();
void read(const void* data, int64_t bytes);  // Both skip a null pointer.
void write(void* data, int64_t bytes);

}  // namespace thor_trt::fake_gpu
