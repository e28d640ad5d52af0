#include "tensorrt/log.h"

#include <atomic>
#include <cstdio>

namespace thor_trt::tensorrt {
namespace {

std::atomic<nvinfer1::ILoggerFinder*> logger_finder{nullptr};

void log(nvinfer1::ILogger::Severity severity, std::string_view subject,
         const char* message) noexcept {
  char line[2048];  // On the stack, because the error may be that memory ran out.
  std::snprintf(line, sizeof line, "thor-trt: %.*s: %s", static_cast<int>(subject.size()),
                subject.data(), message);
  nvinfer1::ILoggerFinder* finder = logger_finder;
  if (nvinfer1::ILogger* logger = finder ? finder->findLogger() : nullptr) {
    logger->log(severity, line);
  } else {
    std::fprintf(stderr, "%s\n", line);
  }
}

}  // namespace

void set_logger_finder(nvinfer1::ILoggerFinder* finder) noexcept { logger_finder = finder; }

void log_error(std::string_view subject, const char* message) noexcept {
  log(nvinfer1::ILogger::Severity::kERROR, subject, message);
}

void log_warning(const char* message) noexcept {
  log(nvinfer1::ILogger::Severity::kWARNING, "tactics", message);
}

}  // namespace thor_trt::tensorrt
