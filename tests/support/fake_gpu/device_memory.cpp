#include "core/device_memory.h"

#include <cstdlib>
#include <cstring>
#include <new>
#include <thread>

namespace thor_trt {

int current_device() { return 0; }
void select_device(int) {}

void wait_for_device() {
  while (std::getenv("THOR_TRT_FAKE_HANG")) std::this_thread::sleep_for(std::chrono::hours(1));
}

std::string device_identity() {
  const char* driver = std::getenv("THOR_TRT_FAKE_DRIVER");
  return std::string("Fake GPU, 0, driver ") + (driver ? driver : "1");
}

std::shared_ptr<uint8_t> allocate_filled(int64_t bytes, uint8_t value) {
  void* memory = nullptr;
  if (posix_memalign(&memory, 256, bytes) != 0) throw std::bad_alloc();
  return {static_cast<uint8_t*>(std::memset(memory, value, bytes)), std::free};
}

void upload(void* target, const Bytes& bytes) { std::memcpy(target, bytes.data(), bytes.size()); }

Bytes download(const void* source, int64_t bytes) {
  wait_for_device();
  const auto* first = static_cast<const uint8_t*>(source);
  return {first, first + bytes};
}

}  // namespace thor_trt
