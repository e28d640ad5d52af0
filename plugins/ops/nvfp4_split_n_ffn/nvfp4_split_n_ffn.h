// y = x + gate * down(gelu(up(modulate(norm(x)))))
#pragma once

#include "layers/linear_contract.h"

namespace thor_trt::nvfp4_split_n_ffn {

inline constexpr WeightPorts kUp{"up_weight", "up_block_scales", "up_global_scales", "up_bias",
                                 "up_lora"};
inline constexpr WeightPorts kDown{"down_weight", "down_block_scales", "down_global_scales",
                                   "down_bias", "down_lora"};

std::vector<Tactic> tactics();

}  // namespace thor_trt::nvfp4_split_n_ffn
