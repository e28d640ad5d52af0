// Usage: program SIZE... -- FILE...
// Loads each file into a device buffer, runs the kernel, and writes the first buffer back.
#include <cuda_runtime_api.h>

#include <cstdio>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <string>
#include <vector>

#include "launch.h"

namespace {

void check(cudaError_t status) {
  if (status == cudaSuccess) return;
  std::fprintf(stderr, "CUDA: %s\n", cudaGetErrorString(status));
  std::fflush(stdout);
  std::_Exit(1);  // The driver's teardown can hang after a failed kernel.
}

}  // namespace

int main(int, char** words) {
  std::vector<int> sizes;
  while (*++words && std::string(*words) != "--") sizes.push_back(std::stoi(*words));
  if (!*words || !*++words) {
    std::fputs("Usage: program SIZE... -- FILE...\n", stderr);
    return 2;
  }
  std::vector<void*> buffers;
  for (char** file = words; *file; ++file) {
    std::vector<char> bytes(std::filesystem::file_size(*file));
    std::ifstream(*file, std::ios::binary).read(bytes.data(), bytes.size());
    check(cudaMalloc(&buffers.emplace_back(), bytes.size()));
    check(cudaMemcpy(buffers.back(), bytes.data(), bytes.size(), cudaMemcpyHostToDevice));
  }
  const bool launched = launch(sizes.data(), buffers.data());
  check(cudaGetLastError());
  check(cudaDeviceSynchronize());
  if (!launched) {
    std::fputs("The kernel refused these sizes.\n", stderr);
    return 2;
  }
  std::vector<char> bytes(std::filesystem::file_size(*words));
  check(cudaMemcpy(bytes.data(), buffers[0], bytes.size(), cudaMemcpyDeviceToHost));
  std::ofstream(*words, std::ios::binary).write(bytes.data(), bytes.size());
}
