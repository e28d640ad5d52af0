#include <memory>

#include "core/cuda_check.cuh"
#include "core/stopwatch.h"

namespace thor_trt {
namespace {

auto make_event() {
  cudaEvent_t event = nullptr;
  check_cuda(cudaEventCreate(&event), "could not create an event");
  return std::unique_ptr<CUevent_st, decltype(&cudaEventDestroy)>(event, cudaEventDestroy);
}

}  // namespace

bool is_capturing(Stream stream) {
  cudaStreamCaptureStatus status{};
  check_cuda(cudaStreamIsCapturing(static_cast<cudaStream_t>(stream), &status),
             "could not query the stream");
  return status != cudaStreamCaptureStatusNone;
}

float time_on_gpu(const std::function<void()>& enqueue, Stream stream) {
  constexpr const char* kFailure = "could not time a tactic";
  const auto start = make_event(), end = make_event();
  check_cuda(cudaEventRecord(start.get(), static_cast<cudaStream_t>(stream)), kFailure);
  enqueue();
  check_cuda(cudaEventRecord(end.get(), static_cast<cudaStream_t>(stream)), kFailure);
  check_cuda(cudaEventSynchronize(end.get()), kFailure);
  float milliseconds = 0;
  check_cuda(cudaEventElapsedTime(&milliseconds, start.get(), end.get()), kFailure);
  return milliseconds;
}

}  // namespace thor_trt
