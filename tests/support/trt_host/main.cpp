// trt_host LIBRARY OP build|run < JOB
#include <atomic>
#include <cstdlib>
#include <iostream>
#include <new>

#include "host.h"

namespace {

constexpr int kRefused = 3;  // Unlike a sanitiser's status or a signal.
std::atomic<int64_t> allocations{0};

}  // namespace

void* operator new(size_t bytes, const std::nothrow_t&) noexcept {
  ++allocations;
  return std::malloc(bytes ? bytes : 1);
}

void* operator new(size_t bytes) {
  if (void* memory = operator new(bytes, std::nothrow)) return memory;
  throw std::bad_alloc();
}

void operator delete(void* memory) noexcept { std::free(memory); }
void operator delete(void* memory, size_t) noexcept { std::free(memory); }

int64_t host::allocation_count() { return allocations; }

int main(int count, char** words) {
  try {
    host::expect(count == 4, "reading the command line");
    const host::Session session(words[1], words[2]);
    (std::string(words[3]) == "build" ? host::build : host::run)(session, std::cin);
    return 0;
  } catch (const std::exception& error) {
    std::cerr << "host: " << error.what() << '\n';
    return kRefused;
  }
}
