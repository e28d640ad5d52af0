// Q, K and V in cuDNN's MXFP8 layouts. Each 128 tokens of a head have one 128x4 tile of scales:
// for Q and K its rows are tokens, and for V they are channels.
#pragma once

#include "core/op.h"
#include "device/attention/attention.h"

namespace thor_trt {

constexpr int kMxBlock = 32;
constexpr int kMxTokens = 128;
constexpr int kMxTileBytes = kScaleTileRows * kScaleTileColumns;
constexpr int kMxOperands = 3, kMxValue = 2;

inline constexpr const char* kMxPayloadPorts[] = {"query", "key", "value"};
inline constexpr const char* kMxScalePorts[] = {"query_scales", "key_scales", "value_scales"};

struct Mxfp8Operand {
  uint8_t* payload = nullptr;  // E4M3 [batch, heads, tokens, 128].
  uint8_t* scales = nullptr;   // UE8M0.
  int32_t tokens = 0;          // Padded for Q and K, but not for V.

  constexpr int64_t payload_offset(int64_t batch_head, int token, int channel) const {
    return (batch_head * tokens + token) * kHeadWidth + channel;
  }
  constexpr int64_t tile_offset(int64_t batch_head, int token) const {
    return (batch_head * ceil_div(tokens, kMxTokens) + token / kMxTokens) * kMxTileBytes;
  }
  // `position` counts along the axis that is scaled.
  static constexpr int in_tile(uint32_t row, uint32_t position) {
    return row % 32 * 16 + row / 32 % 4 * 4 + position / kMxBlock % 4;
  }
};

inline std::vector<Port> mxfp8_ports() {
  std::vector<Port> ports;
  for (int i = 0; i < kMxOperands; ++i) {
    ports.push_back({kMxPayloadPorts[i], DType::kInt8});
    ports.push_back({kMxScalePorts[i], DType::kInt8});
  }
  return ports;
}

inline Mxfp8Operand mxfp8_operand(const Call& call, int index) {
  const Tensor& payload = call[kMxPayloadPorts[index]];
  return {payload.as<uint8_t>(), call.data<uint8_t>(kMxScalePorts[index]),
          static_cast<int32_t>(payload.shape[2])};
}

}  // namespace thor_trt
