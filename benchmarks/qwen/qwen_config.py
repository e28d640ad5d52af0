"""Qwen3-Next-80B-A3B, Qwen3.6-35B-A3B and Qwen3.8-27B: the sizes that the miniature lacks."""

from dataclasses import replace

from export.qwen import miniature
from export.qwen.config import DENSE_3_5, MOE_3_5

NEXT_80B = replace(
    miniature.CONFIG,
    layers=12 * miniature.CONFIG.layers,
    vocabulary=151936,
    width=2048,
    max_positions=262144,
    heads=16,
    delta_key_heads=16,
    delta_value_heads=32,
    experts=512,
    chosen_experts=10,
    expert_width=512,
    shared_width=512,
)
MOE_35B = replace(
    NEXT_80B,
    family=MOE_3_5,
    layers=10 * miniature.CONFIG.layers,
    vocabulary=248320,
    experts=256,
    chosen_experts=8,
)
DENSE_27B = replace(
    MOE_35B,
    family=DENSE_3_5,
    layers=16 * tuple(layer._replace(has_experts=False) for layer in miniature.CONFIG.layers),
    width=5120,
    heads=24,
    key_heads=4,
    delta_value_heads=48,
    mlp_width=17408,
    experts=0,
    chosen_experts=0,
    expert_width=0,
    shared_width=0,
)
