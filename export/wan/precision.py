"""The number format of each of the blocks' linear layers."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase

from export.checkpoint import QuantisedWeights, Weights, storage_of
from export.wan.config import GATE
from export.wan.names import to_original
from export.wan.options import Options
from thor_trt.contracts import WeightFormat
from thor_trt.errors import Error

_LOW_TO_HIGH: tuple[WeightFormat, ...] = ("nvfp4", "fp8", "bf16")
_JOINED = (rf"(attn1\.to_[qkv]|{GATE})$", r"attn2\.to_[kv]$")  # Each set becomes one node.


@dataclass(frozen=True)
class Layer:
    weight_format: WeightFormat
    rounded: bool = True  # False where the checkpoint's codes carry over.
    per_row: bool = False  # Its node has a global scale for each row.
    input_bound: float | None = None  # From the checkpoint's calibration.


def block_layers(weights: Weights) -> list[str]:
    matrices = (key for key, shape in weights.shapes.items() if len(shape) == 2)
    return [key.removesuffix(".weight") for key in matrices if key.startswith("blocks.")]


def own_precision(*parts: Weights) -> WeightFormat | None:
    """The format that most of the quantised layers have."""
    counts = Counter(
        storage_of(weights, f"{layer}.weight").weight_format
        for weights in parts
        for layer in block_layers(weights)
    )
    del counts["bf16"]
    return counts.most_common(1)[0][0] if counts else None


def choose_layers(weights: Weights, options: Options) -> dict[str, Layer]:
    """It reads no weights, so it can precede the download."""
    stored = {layer: storage_of(weights, f"{layer}.weight") for layer in block_layers(weights)}
    as_stored = options.precision == own_precision(weights)
    formats = {n: x.weight_format if as_stored else options.precision for n, x in stored.items()}
    for rule in options.keep:
        names, least = _kept(rule, formats)
        formats |= {name: max(formats[name], least, key=_LOW_TO_HIGH.index) for name in names}
    layers: dict[str, Layer] = {}
    for group in _groups(formats):
        shared = max((formats[name] for name in group), key=_LOW_TO_HIGH.index)
        carried = [n for n in group if stored[n].usable and stored[n].weight_format == shared]
        per_row = any(stored[name].per_row for name in carried)
        layers |= {name: Layer(shared, name not in carried, per_row) for name in group}
    return layers


def calibrate(layers: Mapping[str, Layer], weights: Weights) -> dict[str, Layer]:
    """Adds the checkpoint's static activation scales, to the layers that keep its format."""
    result = dict(layers)
    if not isinstance(weights, QuantisedWeights):
        return result
    for group in _groups(layers):
        keys = [f"{name}.weight" for name in group]
        if all(weights.storage(k).weight_format == layers[group[0]].weight_format for k in keys):
            bounds = [weights.input_bound(key) or 0.0 for key in keys]
            if all(bounds):
                result |= {name: replace(layers[name], input_bound=max(bounds)) for name in group}
    return result


def _groups(layers: Iterable[str]) -> list[list[str]]:
    groups: dict[str, list[str]] = {}
    for layer in layers:
        node = layer
        for index, pattern in enumerate(_JOINED):
            node = re.sub(pattern, str(index), node)
        groups.setdefault(node, []).append(layer)
    return list(groups.values())


def _kept(rule: str, layers: Iterable[str]) -> tuple[list[str], WeightFormat]:
    pattern, _, least = rule.lower().partition("=")
    if least not in ("", "fp8", "bf16"):
        raise Error(f"--keep {rule}: {least!r} is not a higher precision. Use fp8 or bf16.")
    names = [
        layer
        for layer in layers
        if any(
            fnmatchcase(f"{name}.", f"{pattern.rstrip('.')}.*")
            for name in (layer, to_original(layer))
        )
    ]
    if not names:
        raise Error(
            f"--keep {rule} matches none of the blocks' linear layers; the others are never "
            "quantised. Match names such as blocks.0.attn1.to_q or blocks.0.ffn.net.2."
        )
    return names, "fp8" if least == "fp8" else "bf16"
