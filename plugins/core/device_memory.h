// What the tactics' checks need from the GPU. It includes no CUDA header, and `launch` never uses
// it.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "core/gpu.h"

namespace thor_trt {

using Bytes = std::vector<uint8_t>;

int current_device();
void select_device(int device);

// The current device's name and UUID, and its driver's version. Safe during graph capture.
std::string device_identity();

// These work on the default stream, and wait for the whole device.
std::shared_ptr<uint8_t> allocate_filled(int64_t bytes, uint8_t value);
void upload(void* target, const Bytes& bytes);
Bytes download(const void* source, int64_t bytes);
void wait_for_device();

}  // namespace thor_trt
