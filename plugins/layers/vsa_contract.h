// The tiled tensors that pass from Vsa64Tile to VsaAttention.
#pragma once

#include "core/error.h"
#include "layers/attention_contract.h"

namespace thor_trt {

inline constexpr const char* kTiledPorts[] = {"query", "key", "value", "gate"};

inline int count_tiled(const Attributes& attributes) {
  return attributes.integer("has_gate") ? 4 : 3;
}

inline std::vector<Port> tiled_ports(const Attributes& attributes) {
  std::vector<Port> ports;
  for (int i = 0; i < count_tiled(attributes); ++i)
    ports.push_back({kTiledPorts[i], DType::kBFloat16});
  return ports;
}

inline void check_vsa_grid(const Call& call, const char* port) {
  const Shape& shape = call[port].shape;
  require_grid(call, port);
  check_token_counts(port, shape, count_tokens(shape));
  const int tiles = token_grid(shape).tiles();
  require(tiles <= kMaxVsaTiles, port, " is ", shape, ", which makes ", tiles,
          " tiles; the most is ", kMaxVsaTiles);
}

}  // namespace thor_trt
