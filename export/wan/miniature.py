"""Wan2.2's real architecture, narrow and shallow, with seeded random weights."""

from __future__ import annotations

import json
import math
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from export.wan.config import CLASS_NAME, Config, parse_config, tensor_shapes
from thor_trt.contracts import Shape
from thor_trt.errors import Error

# Bundles record it. Raise it whenever the sizes or the draws below change.
REVISION = 1

_SIZES = {"num_attention_heads": 2, "ffn_dim": 768, "num_layers": 2, "text_dim": 128}
_GATE_ROWS = [2, 5]


@dataclass(frozen=True)
class Variant:
    in_channels: int
    out_channels: int
    parts: tuple[str, ...] = ("transformer", "transformer_2")
    boundary_ratio: float | None = None
    per_frame_timestep: bool = False
    vae_stride: tuple[int, int, int] = (4, 8, 8)
    has_gate: bool = False
    pipeline: str = "WanPipeline"

    def config(self, **overrides: Any) -> Config:
        channels = {"in_channels": self.in_channels, "out_channels": self.out_channels}
        return parse_config(_SIZES | channels | overrides, "the miniature")


VARIANTS = {
    "t2v": Variant(16, 16, boundary_ratio=0.875),
    "i2v": Variant(36, 16, boundary_ratio=0.9, pipeline="WanImageToVideoPipeline"),
    "ti2v": Variant(48, 48, ("transformer",), per_frame_timestep=True, vae_stride=(4, 16, 16)),
    "fastwan": Variant(16, 16, ("transformer",), has_gate=True, pipeline="WanDMDPipeline"),
}


@dataclass(frozen=True)
class RandomWeights:
    """Each tensor follows from the seed and its name alone, so none needs to be stored."""

    shapes: dict[str, Shape]
    part: str
    seed: int

    def tensor(self, key: str, rows: slice = slice(None)) -> Tensor:
        generator = np.random.default_rng([self.seed, zlib.crc32(f"{self.part}/{key}".encode())])
        return torch.from_numpy(_draw(generator, key, self.shapes[key]))[rows].bfloat16()


def _draw(generator: np.random.Generator, key: str, shape: Shape) -> np.ndarray:
    """Default initialisation has zero biases and unit gains, which hide a dropped tensor."""
    if key.endswith(("norm_q.weight", "norm_k.weight")):  # Peaked attention: positions matter.
        return generator.uniform(1.0, 2.0, shape)
    if key.endswith("norm2.weight"):
        return generator.uniform(0.5, 1.5, shape)
    values = generator.standard_normal(shape, np.float32)
    if key.endswith("scale_shift_table"):
        values *= 0.3
        if key.startswith("blocks."):
            values[:, _GATE_ROWS] += 1
    elif key.endswith("to_k.bias"):  # Softmax cancels most of it.
        values *= 0.5
    elif key.endswith("bias"):
        values *= 0.1
    else:
        values /= math.sqrt(math.prod(shape[1:]))
    return values


def write(folder: Path, variant: str = "t2v", seed: int = 0, **config_overrides: Any) -> None:
    """Has diffusers save the transformers, and adds the pipeline's index and the VAE's strides."""
    from diffusers import WanTransformer3DModel

    from export.wan.tracing import add_gates

    if variant not in VARIANTS:
        raise Error(f"there is no miniature {variant!r}; use one of {', '.join(VARIANTS)}.")
    chosen, folder = VARIANTS[variant], Path(folder)
    config = chosen.config(**config_overrides)
    shapes = tensor_shapes(config, chosen.has_gate)
    for part in chosen.parts:
        weights = RandomWeights(shapes, part, seed)
        with torch.device("meta"):
            model = WanTransformer3DModel(**config)
        if chosen.has_gate:
            add_gates(model)
        model.load_state_dict({key: weights.tensor(key) for key in shapes}, assign=True)
        model.save_pretrained(folder / part)
    index = {
        "_class_name": chosen.pipeline,
        "boundary_ratio": chosen.boundary_ratio,
        "expand_timesteps": chosen.per_frame_timestep,
        **{part: ["diffusers", CLASS_NAME] for part in chosen.parts},
    }
    temporal, spatial, _ = chosen.vae_stride
    vae = {"scale_factor_temporal": temporal, "scale_factor_spatial": spatial}
    (folder / "model_index.json").write_text(json.dumps(index, indent=2))
    (folder / "vae").mkdir(exist_ok=True)
    (folder / "vae/config.json").write_text(json.dumps(vae, indent=2))
