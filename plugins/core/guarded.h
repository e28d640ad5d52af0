// Turns exceptions into the C ABI's status and last error.
#pragma once

#include <exception>
#include <string>

namespace thor_trt {

inline thread_local std::string last_error;

template <class Body>
int guarded(Body body) noexcept {
  try {
    body();
    return 0;
  } catch (const std::exception& error) {
    last_error = error.what();
    return 1;
  }
}

}  // namespace thor_trt
