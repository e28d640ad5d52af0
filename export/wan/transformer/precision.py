"""The number format of each of the blocks' linear layers."""

from __future__ import annotations

from export.checkpoints.activations import marked_full_precision, weight_only_nvfp4
from export.checkpoints.weights import Weights
from export.rounding.precision import Layer, Naming, commonest_quantised, highest
from export.wan.options import Options
from export.wan.source.part import Part
from thor_trt.contracts import WeightFormat
from thor_trt.models.wan_names import GATE, to_original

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


def choose_layers(part: Part, options: Options) -> dict[str, Layer]:
    """It reads no weights, so it can precede the download, but a mark may show only after it."""
    weights = part.weights
    stored = {layer: weights.storage(f"{layer}.weight") for layer in block_layers(weights)}
    as_stored = options.precision == own_precision(weights)
    formats = {n: x.weight_format if as_stored else options.precision for n, x in stored.items()}
    least: dict[str, WeightFormat] = dict.fromkeys(spared_ends(part, options), "fp8")
    if not options.quantise_activations:
        least |= unquantised_activations(part)
    formats |= {name: highest([formats[name], x]) for name, x in least.items()}
    return _NAMING.settle(formats, options.keep, weights)


def spared_ends(part: Part, options: Options) -> list[str]:
    """The layers of the first and last blocks that would otherwise be rounded to NVFP4."""
    inner = range(options.fp8_ends, part.config["num_layers"] - options.fp8_ends)
    if options.precision != "nvfp4" or own_precision(part.weights) == "nvfp4":
        return []
    return [name for name in block_layers(part.weights) if int(name.split(".")[1]) not in inner]


def unquantised_activations(part: Part) -> dict[str, WeightFormat]:
    """The least format of each layer that its makers ran so. Ours round both operands alike."""
    if not part.stored:
        return {}
    least: dict[str, WeightFormat] = dict.fromkeys(weight_only_nvfp4(part.stored), "fp8")
    least |= dict.fromkeys(marked_full_precision(part.stored), "bf16")
    return {x: least[f"{x}.weight"] for x in block_layers(part.weights) if f"{x}.weight" in least}
