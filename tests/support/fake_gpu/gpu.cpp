#include "core/gpu.h"

#include <atomic>
#include <cstdlib>
#include <cstring>

#include "fake_gpu.h"

namespace {

std::atomic<int64_t> launches{0}, bytes_moved{0};

// Whether to go on and touch the memory.
bool count_bytes(const void* data, int64_t moved) {
  if (data) bytes_moved += moved;
  return data && !std::getenv("THOR_TRT_FAKE_COUNT_ONLY");
}

}  // namespace

extern "C" int64_t thor_trt_fake_launch_count() { return launches; }
extern "C" int64_t thor_trt_fake_bytes_moved() { return bytes_moved; }
extern "C" void thor_trt_fake_add_launches(int count) { launches += count; }

namespace thor_trt {

Gpu current_gpu() {
  const char* capability = std::getenv("THOR_TRT_FAKE_CAPABILITY");
  return {capability ? std::atoi(capability) : 90, 20, 32 << 20, true};
}

void fake_gpu::count_launch() { ++launches; }

void fake_gpu::read(const void* data, int64_t bytes) { read(data, bytes, bytes); }

void fake_gpu::write(void* data, int64_t bytes) { write(data, bytes, bytes); }

void fake_gpu::read(const void* data, int64_t bytes, int64_t moved) {
  if (!count_bytes(data, moved)) return;
  const auto* memory = static_cast<const volatile uint8_t*>(data);
  constexpr int64_t kSmallestRedZone = 16;
  for (int64_t i = 0; i < bytes; i += kSmallestRedZone) static_cast<void>(memory[i] + 0);
  if (bytes > 0) static_cast<void>(memory[bytes - 1] + 0);
}

void fake_gpu::write(void* data, int64_t bytes, int64_t moved) {
  if (count_bytes(data, moved)) std::memset(data, 0, bytes);
}

}  // namespace thor_trt
