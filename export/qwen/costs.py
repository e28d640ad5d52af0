"""What a bundle stores and what a decoded token reads, without reading any weights."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass

from export.qwen.config import EMBEDDING, HEAD, Config
from export.qwen.drafter import shares_head
from export.qwen.options import DRAFT_HEAD, Options, is_routed
from export.qwen.shapes import drafter_shapes, tensor_shapes
from export.rounding.precision import BYTES_PER_WEIGHT, Layer
from thor_trt.contracts import GatedDeltaNet, Shape
from thor_trt.contracts.gated_attention import GATED_HEAD_WIDTH
from thor_trt.contracts.gated_delta_net import CONV_TAPS, DELTA_HEAD_WIDTH

THOR_BYTES_PER_SECOND = 273e9


@dataclass(frozen=True)
class Costs:
    """In bytes. All but `stored` are for one token of one sequence."""

    stored: int
    experts: int
    dense: int
    state: int  # DeltaNet's, read and written.
    cache_per_position: int

    def per_token(self, context: int = 0) -> int:
        return self.experts + self.dense + self.state + context * self.cache_per_position


def costs(config: Config, options: Options, layers: Mapping[str, Layer] | None = None) -> Costs:
    shapes = tensor_shapes(config) | {HEAD: (config.vocabulary, config.width)}
    sizes = {key: _bytes(key, shape, options, layers or {}) for key, shape in shapes.items()}
    stored = sum(sizes.values())
    routed = sum(size for key, size in sizes.items() if is_routed(key))
    attentions = sum(layer.has_attention for layer in config.layers)
    conv_width = GatedDeltaNet(config.delta_key_heads, config.delta_value_heads).conv_width
    state = 4 * config.delta_value_heads * DELTA_HEAD_WIDTH**2 + 2 * (CONV_TAPS - 1) * conv_width
    return Costs(
        stored=stored,
        experts=routed * config.chosen_experts // max(config.experts, 1),
        dense=stored - routed - sizes[EMBEDDING] + 2 * config.width,
        state=2 * state * (len(config.layers) - attentions),
        cache_per_position=attentions * _cache_bytes(config),
    )


def drafter_costs(
    config: Config, options: Options, layers: Mapping[str, Layer] | None = None
) -> Costs:
    """Of one draft. What it shares with the decoder is read, but not stored again."""
    layers, shapes = layers or {}, drafter_shapes(config)
    shared = shares_head(options, layers)
    head = HEAD if shared else f"{DRAFT_HEAD}.weight"
    shapes[head] = (options.draft_vocabulary or config.vocabulary, config.width)
    sizes = {key: _bytes(key, shape, options, layers) for key, shape in shapes.items()}
    routed = sum(size for key, size in sizes.items() if is_routed(key))
    return Costs(
        stored=sum(sizes.values()) - shared * sizes[head],
        experts=routed * config.chosen_experts // max(config.experts, 1),
        dense=sum(sizes.values()) - routed + 2 * config.width,
        state=0,
        cache_per_position=_cache_bytes(config),
    )


def _cache_bytes(config: Config) -> int:
    """Of one token in one layer."""
    return 2 * config.key_heads * GATED_HEAD_WIDTH * 2


def _bytes(key: str, shape: Shape, options: Options, layers: Mapping[str, Layer]) -> int:
    if len(shape) != 2:
        return math.prod(shape) * (4 if len(shape) == 1 else 2)
    name = key.removesuffix(".weight")
    layer = layers.get(name) or Layer(options.format_of(name))
    scales = 4 * shape[0] * layer.per_row
    return math.ceil(math.prod(shape) * BYTES_PER_WEIGHT[layer.weight_format]) + scales


def memory_bytes(config: Config) -> int:
    """The largest matrix in FP32 with its codes or a layer's block scales."""
    rows = max(
        config.vocabulary // 16, config.mlp_width, config.experts * config.expert_width // 16
    )
    return 6 * rows * config.width
