#include "core/gpu.h"

#include <atomic>
#include <cstdlib>
#include <cstring>

#include "fake_gpu.h"

namespace {
std::atomic<int64_t> launches{0};
}

extern "C" int64_t thor_trt_fake_launch_count() { return launches; }

namespace thor_trt {

Gpu current_gpu() {
  const char* capability = std::getenv("THOR_TRT_FAKE_CAPABILITY");
  return {capability ? std::atoi(capability) : 90, 20, 32 << 20, true};
}

void fake_gpu::count_launch() { ++launches; }

void fake_gpu::read(const void* data, int64_t bytes) {
  if (!data) return;
  const auto* memory = static_cast<const volatile uint8_t*>(data);
  constexpr int64_t kSmallestRedZone = 16;
  for (int64_t i = 0; i < bytes; i += kSmallestRedZone) static_cast<void>(memory[i] + 0);
  if (bytes > 0) static_cast<void>(memory[bytes - 1] + 0);
}

void fake_gpu::write(void* data, int64_t bytes) {
  if (data) std::memset(data, 0, bytes);
}

}  // namespace thor_trt
