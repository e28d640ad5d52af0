"""Refuses before the export what the plugins would refuse when they first run."""

from __future__ import annotations

from export.qwen.config import Config
from thor_trt.errors import Error


def check_kernel_limits(config: Config) -> None:
    # A size, the multiple that it must be, and its limit.
    limits = {
        "hidden_size": (config.width, 64, 8192),
        "vocab_size": (config.vocabulary, 8, 2**20),
        "intermediate_size": (config.mlp_width, 64, 24576),
        "moe_intermediate_size": (config.expert_width, 64, 8192),
        "shared_expert_intermediate_size": (config.shared_width, 64, 8192),
        "num_experts_per_tok": (config.chosen_experts, 1, 16),
        "num_attention_heads": (config.heads, 1, 256),
        "linear_num_value_heads": (config.delta_value_heads, 4, 128),
    }
    for key, (size, multiple, largest) in limits.items():
        if size % multiple or size > largest:
            steps = f"a multiple of {multiple} " if multiple > 1 else ""
            raise Error(
                f"this model has {key} {size}; the kernels take {steps}up to {largest}. "
                "Use another size of Qwen3-Next or Qwen3.5."
            )
