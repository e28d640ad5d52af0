// The inputs of an op that reads Q, K, V and perhaps a gate: columns of one fused `x`, or a strided
// tensor each, as its attribute `source` says.
#pragma once

#include "layers/attention_contract.h"

namespace thor_trt::head_sources {

inline constexpr const char* kPorts[] = {"q", "k", "v", "g"};
inline constexpr const char* kOffsets[] = {"query_offset", "key_offset", "value_offset",
                                           "gate_offset"};

inline bool is_fused(const Attributes& attributes) {
  return attributes.choice("source") == "fused";
}

inline std::vector<Port> ports(const Attributes& attributes, int count) {
  check_heads(attributes);
  if (is_fused(attributes)) return {{"x", DType::kBFloat16}};
  std::vector<Port> ports;
  for (int i = 0; i < count; ++i) ports.push_back({kPorts[i], DType::kBFloat16, /*strided=*/true});
  return ports;
}

inline void check(const Call& call, int count) {
  for (int i = 0; i < count; ++i) {
    is_fused(call.attributes) ? check_head_columns(call, "x", kOffsets[i])
                              : check_strided_heads(call, kPorts[i], kPorts[0]);
  }
}

inline HeadRows rows(const Call& call, int index) {
  return is_fused(call.attributes) ? head_rows(call, "x", kOffsets[index])
                                   : strided_head_rows(call[kPorts[index]]);
}

}  // namespace thor_trt::head_sources
