"""The sizes of Qwen3-Next-80B-A3B."""

from export.qwen.config import NEXT, Config, Layer

NEXT_80B = Config(
    NEXT,
    layers=tuple(Layer(has_attention=index % 4 == 3, has_experts=True) for index in range(48)),
    vocabulary=151936,
    width=2048,
    max_positions=262144,
    heads=16,
    key_heads=2,
    delta_key_heads=16,
    delta_value_heads=32,
    epsilon=1e-6,
    rope_theta=1e7,
    tied_head=False,
    experts=512,
    chosen_experts=10,
    expert_width=512,
    shared_width=512,
)
