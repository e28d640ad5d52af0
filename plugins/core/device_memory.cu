#include <fstream>
#include <iomanip>
#include <map>
#include <mutex>

#include "core/cuda_check.cuh"
#include "core/device_memory.h"

namespace thor_trt {
namespace {

std::string identify(int device) {
  cudaDeviceProp properties{};
  int cuda_version = 0;
  check_cuda(cudaGetDeviceProperties(&properties, device), "could not query the GPU");
  check_cuda(cudaDriverGetVersion(&cuda_version), "could not query the driver");
  std::ostringstream uuid;
  for (uint8_t byte : properties.uuid.bytes) {
    uuid << std::hex << std::setw(2) << std::setfill('0') << int{byte};
  }
  std::string module_version;  // Some containers hide it.
  std::ifstream("/sys/module/nvidia/version") >> module_version;
  return concat(properties.name, ", ", uuid.str(), ", driver ", module_version,
                module_version.empty() ? "" : " ", "for CUDA ", cuda_version / 1000, '.',
                cuda_version % 1000 / 10);
}

}  // namespace

int current_device() {
  int device = 0;
  check_cuda(cudaGetDevice(&device), "found no usable NVIDIA GPU");
  return device;
}

void select_device(int device) { check_cuda(cudaSetDevice(device), "could not select the GPU"); }

std::string device_identity() {
  static std::mutex mutex;
  static std::map<int, std::string> known;
  const int device = current_device();
  const std::lock_guard lock(mutex);
  std::string& identity = known[device];
  if (identity.empty()) identity = identify(device);
  return identity;
}

std::shared_ptr<uint8_t> allocate_filled(int64_t bytes, uint8_t value) {
  uint8_t* memory = nullptr;
  check_cuda(cudaMalloc(&memory, bytes), "could not allocate GPU memory");
  const std::shared_ptr<uint8_t> owner(memory, cudaFree);
  check_cuda(cudaMemset(memory, value, bytes), "could not fill GPU memory");
  wait_for_device();
  return owner;
}

void upload(void* target, const Bytes& bytes) {
  check_cuda(cudaMemcpy(target, bytes.data(), bytes.size(), cudaMemcpyHostToDevice),
             "could not copy to the GPU");
  wait_for_device();
}

Bytes download(const void* source, int64_t bytes) {
  Bytes result(bytes);
  wait_for_device();
  check_cuda(cudaMemcpy(result.data(), source, bytes, cudaMemcpyDeviceToHost),
             "could not copy from the GPU");
  return result;
}

void wait_for_device() { check_cuda(cudaDeviceSynchronize(), "a kernel failed"); }

}  // namespace thor_trt
