"""The number format of each of the blocks' linear layers."""

from __future__ import annotations

from export.checkpoints.weights import Weights
from export.rounding.precision import Layer, Naming, commonest_quantised
from export.wan.options import Options
from export.wan.source.config import GATE
from export.wan.source.names import to_original
from thor_trt.contracts import WeightFormat

_NAMING = Naming(
    joined=(rf"(attn1\.to_[qkv]|{GATE})$", r"attn2\.to_[kv]$"),
    alias=to_original,
    examples="blocks.0.attn1.to_q or blocks.0.ffn.net.2",
)
calibrate = _NAMING.calibrate


def block_layers(weights: Weights) -> list[str]:
    matrices = (key for key, shape in weights.shapes.items() if len(shape) == 2)
    return [key.removesuffix(".weight") for key in matrices if key.startswith("blocks.")]


def own_precision(*parts: Weights) -> WeightFormat | None:
    """The format that most of the quantised layers have."""
    return commonest_quantised(
        weights.storage(f"{layer}.weight").weight_format
        for weights in parts
        for layer in block_layers(weights)
    )


def choose_layers(weights: Weights, options: Options) -> dict[str, Layer]:
    """It reads no weights, so it can precede the download."""
    stored = {layer: weights.storage(f"{layer}.weight") for layer in block_layers(weights)}
    as_stored = options.precision == own_precision(weights)
    formats = {n: x.weight_format if as_stored else options.precision for n, x in stored.items()}
    return _NAMING.settle(formats, options.keep, weights)
