// TensorRT's methods may not throw, so errors end here as a log line and a status.
#pragma once

#include <NvInferRuntime.h>

#include <exception>
#include <string_view>

namespace thor_trt::tensorrt {

// Until a finder gives a logger, messages go to stderr.
void set_logger_finder(nvinfer1::ILoggerFinder* finder) noexcept;

void log_error(std::string_view subject, const char* message) noexcept;
void log_warning(const char* message) noexcept;

// The result of `body`, or `failure` if it throws.
template <class Result, class Body>
Result guarded(std::string_view subject, Result failure, Body body) noexcept {
  try {
    return body();
  } catch (const std::exception& error) {
    log_error(subject, error.what());
  } catch (...) {
    log_error(subject, "unknown exception");
  }
  return failure;
}

// 0 unless `body` throws.
template <class Body>
int32_t status_of(std::string_view subject, Body body) noexcept {
  return guarded(subject, -1, [&] {
    body();
    return 0;
  });
}

}  // namespace thor_trt::tensorrt
