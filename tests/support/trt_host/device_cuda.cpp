#include <cuda_runtime_api.h>

#include "device.h"

namespace host {
namespace {

void check(cudaError_t status) {
  if (status != cudaSuccess) throw std::runtime_error(cudaGetErrorString(status));
}

}  // namespace

std::shared_ptr<void> allocate(size_t bytes) {
  void* memory = nullptr;
  if (bytes > 0) check(cudaMalloc(&memory, bytes));
  return {memory, cudaFree};
}

void upload(void* device, const std::vector<char>& bytes) {
  if (bytes.empty()) return;
  check(cudaMemcpy(device, bytes.data(), bytes.size(), cudaMemcpyHostToDevice));
  check(cudaDeviceSynchronize());  // A copy from pageable memory may return before it lands.
}

std::vector<char> download(const void* device, size_t bytes) {
  std::vector<char> result(bytes);
  if (bytes > 0) check(cudaMemcpy(result.data(), device, bytes, cudaMemcpyDeviceToHost));
  return result;
}

void execute(const std::function<void(cudaStream_t)>& work, bool as_graph) {
  cudaStream_t stream = nullptr;
  check(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
  if (as_graph) {
    // In this mode an allocation, a synchronisation or a read-back breaks the capture.
    check(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
    work(stream);
    cudaGraph_t graph = nullptr;
    check(cudaStreamEndCapture(stream, &graph));
    cudaGraphExec_t executable = nullptr;
    check(cudaGraphInstantiateWithFlags(&executable, graph, 0));
    check(cudaGraphLaunch(executable, stream));
    check(cudaStreamSynchronize(stream));
    check(cudaGraphExecDestroy(executable));
    check(cudaGraphDestroy(graph));
  } else {
    work(stream);
    check(cudaStreamSynchronize(stream));
  }
  check(cudaStreamDestroy(stream));
}

}  // namespace host
