"""The configs of the releases that have short names, and the sizes published for them."""

import math

import pytest

from export.qwen.config import parse_config
from export.qwen.limits import check_kernel_limits
from export.qwen.options import RELEASES
from export.qwen.shapes import drafter_shapes, tensor_shapes

COMMON = {
    "attention_bias": False,
    "attn_output_gate": True,
    "full_attention_interval": 4,
    "head_dim": 256,
    "hidden_act": "silu",
    "linear_conv_kernel_dim": 4,
    "linear_key_head_dim": 128,
    "linear_num_key_heads": 16,
    "linear_value_head_dim": 128,
    "mamba_ssm_dtype": "float32",
    "max_position_embeddings": 262144,
    "mtp_num_hidden_layers": 1,
    "mtp_use_dedicated_embeddings": False,
    "partial_rotary_factor": 0.25,
    "rms_norm_eps": 1e-6,
    "rope_parameters": {
        "mrope_interleaved": True,
        "mrope_section": [11, 11, 10],
        "partial_rotary_factor": 0.25,
        "rope_theta": 10000000,
        "rope_type": "default",
    },
    "vocab_size": 248320,
}
TEXT_CONFIGS = {
    "qwen3.6-35b": {
        "model_type": "qwen3_5_moe_text",
        "hidden_size": 2048,
        "num_hidden_layers": 40,
        "num_attention_heads": 16,
        "num_key_value_heads": 2,
        "linear_num_value_heads": 32,
        "num_experts": 256,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 512,
        "shared_expert_intermediate_size": 512,
    },
    "qwen3.8-27b": {
        "model_type": "qwen3_5_text",
        "hidden_size": 5120,
        "num_hidden_layers": 64,
        "num_attention_heads": 24,
        "num_key_value_heads": 4,
        "linear_num_value_heads": 48,
        "intermediate_size": 17408,
        "output_gate_type": "swish",
    },
}


def config_of(name):
    text = COMMON | TEXT_CONFIGS[name]
    outer = {"model_type": text["model_type"].removesuffix("_text"), "tie_word_embeddings": False}
    return parse_config(outer | {"text_config": text}, RELEASES[name])


@pytest.mark.parametrize(
    ("name", "published"), [("qwen3.6-35b", 35_951_822_704), ("qwen3.8-27b", 27_781_427_952)]
)
def test_the_tensors_add_up_to_the_published_count(name, published):
    config = config_of(name)
    check_kernel_limits(config)
    vision = 437_132_016 + 4609 * config.width  # The same tower, and its last projection.
    shapes = tensor_shapes(config) | drafter_shapes(config)
    assert sum(map(math.prod, shapes.values())) + vision == published
