// self:  y = residual + gate * out(attention(x))
// cross: y = x + out(attention(query(norm(x)), context))
#pragma once

#include "layers/attention_contract.h"
#include "layers/linear_contract.h"

namespace thor_trt::projected_attention {

inline constexpr WeightPorts kQuery{"query_weight", "query_block_scales", "query_global_scales",
                                    "query_bias", "query_lora"};
inline constexpr WeightPorts kOut{"out_weight", "out_block_scales", "out_global_scales", "out_bias",
                                  "out_lora"};

std::vector<Tactic> tactics();

}  // namespace thor_trt::projected_attention
