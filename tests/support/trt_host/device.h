// The GPU as the host uses it: device_cuda.cpp, or device_fake.cpp on the CPU.
#pragma once

#include <functional>
#include <memory>
#include <vector>

#include "host.h"

namespace host {

// Exactly `bytes`, aligned to 256. Null for 0 bytes, as TensorRT may pass an empty tensor.
std::shared_ptr<void> allocate(size_t bytes);
void upload(void* device, const std::vector<char>& bytes);
std::vector<char> download(const void* device, size_t bytes);

// Gives `work` a stream and waits for it. `as_graph` captures the work and replays it.
void execute(const std::function<void(cudaStream_t)>& work, bool as_graph);

}  // namespace host
