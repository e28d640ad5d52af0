// Finding a pixel, and moving eight of its channels.
#pragma once

#include "device/base/fragments.cuh"
#include "device/video/frames.h"

namespace thor_trt::video {

using Channels = Floats<kVector>;

// How many frames came before the call's first.
__device__ inline uint32_t frames_seen(const Frames& frames) {
  return frames.position ? max(__ldg(frames.position), 0) : 0;
}

// `frame` may be negative, down to -frames_seen.
__device__ inline int slot_of(const Frames& frames, int frame) {
  return frames.position ? (frames_seen(frames) + frame) % frames.slots : frame;
}

// Null if the tensor is left out.
__device__ inline uint16_t* frame_at(const Frames& frames, int frame) {
  if (!frames.data) return nullptr;
  return frames.data +
         int64_t{slot_of(frames, frame)} * frames.height * frames.width * frames.channels;
}

__device__ inline int64_t pixel_offset(const Frames& frames, int row, int column) {
  return (int64_t{row} * frames.width + column) * frames.channels;
}

__device__ inline Channels load_channels(const uint16_t* address) {
  return unpack_bf16(load<Words<kVector / 2>>(address));
}

__device__ inline void store_channels(uint16_t* address, const Channels& values) {
  store(address, pack_bf16<kVector>(values.items));
}

__device__ inline Channels load_constants(const float* address) {
  const auto* vectors = reinterpret_cast<const float4*>(address);
  return bit_cast<Channels>(Vector<float4, 2>{__ldg(vectors), __ldg(vectors + 1)});
}

__device__ inline float inverse_length(float squares) {
  constexpr float kSmallest = 1e-24f;
  return rsqrtf(max_or_nan(squares, kSmallest));
}

}  // namespace thor_trt::video
