// Stand-ins for the kernel launchers, so that all host code runs under sanitizers without a GPU.
// They compute nothing: each reads and writes the byte ranges that its kernel would.
#pragma once

#include <cstdint>

namespace thor_trt::fake_gpu {

void count_launch();
void read(const void* data, int64_t bytes);  // Both skip a null pointer.
void write(void* data, int64_t bytes);

// For a kernel that moves another number of bytes than its range holds: it skips some, or it
// returns to them. With THOR_TRT_FAKE_COUNT_ONLY set, bytes are counted and none is touched.
void read(const void* data, int64_t bytes, int64_t moved);
void write(void* data, int64_t bytes, int64_t moved);

}  // namespace thor_trt::fake_gpu
