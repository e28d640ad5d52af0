"""A narrow tiny decoder's file, with random weights."""

from __future__ import annotations

from pathlib import Path

from safetensors.torch import save_file
from torch import Tensor

from export.wan.source import miniature
from export.wan.vae.fast_graph import fast_decoder_graph

NARROW = (12, 8, 6, 4)


def write_fast_decoder(
    path: str | Path, variant: str, **changes: tuple[int, ...]
) -> dict[str, Tensor]:
    """As released: in FP16, and with an encoder. `changes` are other shapes, by key."""
    shapes = fast_decoder_graph(miniature.base(variant).vae.config, NARROW, True, False).shapes
    weights = miniature.RandomWeights(shapes | {"encoder.0.bias": (4,)} | changes, "tiny", 0)
    tensors = {key: weights.tensor(key).half() for key in weights.shapes}
    tensors["decoder.22.weight"] *= 0.1
    tensors["decoder.22.bias"] += 0.5  # Few pixels reach the clamp.
    save_file(tensors, path)
    return {key: x.float() for key, x in tensors.items()}
