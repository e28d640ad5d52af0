"""Refuses before the export what the plugins would refuse when they first run."""

from __future__ import annotations

from export.qwen.config import Config
from thor_trt.contracts import FusedLinear, FusedMoe, Limit
from thor_trt.contracts.gated_attention import GATED_HEAD_WIDTH
from thor_trt.contracts.gated_delta_net import DELTA_HEAD_WIDTH
from thor_trt.errors import Error


def check_kernel_limits(config: Config) -> None:
    linear, moe = FusedLinear("nvfp4").limits(), FusedMoe().limits()  # The strictest format.
    # The output projections bound the heads. DeltaNet's gates are two outputs for each head.
    heads = Limit(linear["K"].most // GATED_HEAD_WIDTH)
    delta_heads = Limit(linear["K"].most // DELTA_HEAD_WIDTH, linear["N"].step // 2)
    limits = {
        "hidden_size": (config.width, moe["C"]),
        "vocab_size": (config.head_rows, linear["N"]),
        "intermediate_size": (config.mlp_width, linear["K"]),
        # No expert is exported that is wider than the widest model.
        "moe_intermediate_size": (config.expert_width, moe["C"]),
        "shared_expert_intermediate_size": (config.shared_width, moe["C"]),
        "num_experts": (config.experts, moe["E"]),
        "num_experts_per_tok": (config.chosen_experts, moe["top_k"]),
        "num_attention_heads": (config.heads, heads),
        "linear_num_value_heads": (config.delta_value_heads, delta_heads),
    }
    for key, (size, limit) in limits.items():
        if not limit.takes(size):
            raise Error(
                f"this model has {key} {size}; the kernels take {limit}. "
                "Use another size of Qwen3-Next or Qwen3.5."
            )
