"""The tensors that a Qwen config implies."""

from __future__ import annotations

from export.qwen.config import EMBEDDING, HEAD, NEXT, Config, Layer
from export.qwen.options import MTP
from thor_trt.contracts import Shape
from thor_trt.contracts.gated_attention import GATED_HEAD_WIDTH
from thor_trt.contracts.gated_delta_net import CONV_TAPS, DELTA_HEAD_WIDTH


def tensor_shapes(config: Config) -> dict[str, Shape]:
    """The text model's keys and shapes, with experts one by one and no head if it is tied."""
    table = (config.vocabulary, config.width)
    shapes: dict[str, Shape] = {EMBEDDING: table, "model.norm.weight": (config.width,)}
    if not config.tied_head:
        shapes[HEAD] = table
    kinds = {layer: _layer_shapes(config, layer) for layer in set(config.layers)}
    for index, layer in enumerate(config.layers):
        shapes |= {f"model.layers.{index}.{key}": shape for key, shape in kinds[layer].items()}
    return shapes


def drafter_shapes(config: Config) -> dict[str, Shape]:
    """Those of the multi-token prediction head, which has no embedding or head of its own."""
    norms = ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm")
    shapes: dict[str, Shape] = {f"{name}.weight": (config.width,) for name in norms}
    shapes["fc.weight"] = (config.width, 2 * config.width)
    layer = _layer_shapes(config, config.drafter_layer)
    shapes |= {f"layers.0.{key}": shape for key, shape in layer.items()}
    return {MTP + key: shape for key, shape in shapes.items()}


def _layer_shapes(config: Config, layer: Layer) -> dict[str, Shape]:
    width = config.width
    weights: dict[str, Shape] = {"input_layernorm": (width,), "post_attention_layernorm": (width,)}
    vectors: dict[str, Shape] = {}
    if layer.has_attention:
        queries, keys = config.heads * GATED_HEAD_WIDTH, config.key_heads * GATED_HEAD_WIDTH
        for name, rows in {"q": 2 * queries, "k": keys, "v": keys}.items():
            weights[f"self_attn.{name}_proj"] = (rows, width)
        weights["self_attn.o_proj"] = (width, queries)
        weights["self_attn.q_norm"] = weights["self_attn.k_norm"] = (GATED_HEAD_WIDTH,)
    else:
        heads = config.delta_value_heads
        values = heads * DELTA_HEAD_WIDTH
        qkv = 2 * config.delta_key_heads * DELTA_HEAD_WIDTH + values
        flat = {"qkv": qkv, "z": values, "b": heads, "a": heads}
        interleaved = {"qkvz": qkv + values, "ba": 2 * heads}
        for name, rows in (interleaved if config.family == NEXT else flat).items():
            weights[f"linear_attn.in_proj_{name}"] = (rows, width)
        weights["linear_attn.conv1d"] = (qkv, 1, CONV_TAPS)
        weights["linear_attn.norm"] = (DELTA_HEAD_WIDTH,)
        weights["linear_attn.out_proj"] = (width, values)
        vectors = {"linear_attn.A_log": (heads,), "linear_attn.dt_bias": (heads,)}
    mlps = {"mlp": config.mlp_width}
    if layer.has_experts:
        weights |= {"mlp.gate": (config.experts, width), "mlp.shared_expert_gate": (1, width)}
        mlps = {f"mlp.experts.{index}": config.expert_width for index in range(config.experts)}
        mlps["mlp.shared_expert"] = config.shared_width
    for name, hidden in mlps.items():
        weights[f"{name}.gate_proj"] = weights[f"{name}.up_proj"] = (hidden, width)
        weights[f"{name}.down_proj"] = (width, hidden)
    return {f"{name}.weight": shape for name, shape in weights.items()} | vectors
