"""Qwen3-Next-80B-A3B: the sizes in which it differs from its miniature."""

from dataclasses import replace

from export.qwen import miniature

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
