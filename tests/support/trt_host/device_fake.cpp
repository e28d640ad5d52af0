#include <algorithm>
#include <cstdlib>

#include "device.h"

namespace host {

std::shared_ptr<void> allocate(size_t bytes) {
  void* memory = nullptr;
  expect(bytes == 0 || posix_memalign(&memory, 256, bytes) == 0, "posix_memalign");
  return {memory, std::free};
}

void upload(void* device, const std::vector<char>& bytes) {
  std::copy(bytes.begin(), bytes.end(), static_cast<char*>(device));
}

std::vector<char> download(const void* device, size_t bytes) {
  const char* first = static_cast<const char*>(device);
  return {first, first + bytes};
}

void execute(const std::function<void(cudaStream_t)>& work, bool) { work(nullptr); }

}  // namespace host
