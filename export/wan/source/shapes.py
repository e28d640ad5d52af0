"""The tensors that a Wan transformer's config implies."""

from __future__ import annotations

import math

from export.wan.source.config import Config
from thor_trt.contracts import HEAD_WIDTH, Shape
from thor_trt.models.wan_names import GATE


def tensor_shapes(config: Config, has_gate: bool = False) -> dict[str, Shape]:
    """The keys and shapes of the checkpoint. Far quicker than importing diffusers to ask it."""
    width, patch = config["num_attention_heads"] * HEAD_WIDTH, config["patch_size"]
    layers: dict[str, Shape] = {
        "patch_embedding": (width, config["in_channels"], *patch),
        "condition_embedder.time_embedder.linear_1": (width, config["freq_dim"]),
        "condition_embedder.time_embedder.linear_2": (width, width),
        "condition_embedder.time_proj": (6 * width, width),
        "condition_embedder.text_embedder.linear_1": (width, config["text_dim"]),
        "condition_embedder.text_embedder.linear_2": (width, width),
        "proj_out": (config["out_channels"] * math.prod(patch), width),
    }
    shapes: dict[str, Shape] = {"scale_shift_table": (1, 2, width)}
    for index in range(config["num_layers"]):
        block = f"blocks.{index}"
        shapes[f"{block}.scale_shift_table"] = (1, 6, width)
        for attention in (f"{block}.attn1", f"{block}.attn2"):
            for projection in ("to_q", "to_k", "to_v", "to_out.0"):
                layers[f"{attention}.{projection}"] = (width, width)
            for norm in ("norm_q", "norm_k"):
                shapes[f"{attention}.{norm}.weight"] = (width,)
        if has_gate:
            layers[f"{block}.{GATE}"] = (width, width)
        layers[f"{block}.norm2"] = (width,)
        layers[f"{block}.ffn.net.0.proj"] = (config["ffn_dim"], width)
        layers[f"{block}.ffn.net.2"] = (width, config["ffn_dim"])
    for layer, shape in layers.items():
        shapes[f"{layer}.weight"], shapes[f"{layer}.bias"] = shape, shape[:1]
    return shapes
