"""The number format of each linear layer, from the options and from how it is stored."""

from __future__ import annotations

import argparse
import re
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase

from export.checkpoints.weights import Weights
from thor_trt.contracts import WeightFormat
from thor_trt.errors import Error

BYTES_PER_WEIGHT = {"nvfp4": 9 / 16, "fp8": 1, "bf16": 2}

_LOW_TO_HIGH: tuple[WeightFormat, ...] = ("nvfp4", "fp8", "bf16")


@dataclass(frozen=True)
class Layer:
    weight_format: WeightFormat
    rounded: bool = True  # False where the checkpoint's codes carry over.
    per_row: bool = False  # Its node has a global scale for each row.
    input_bound: float | None = None  # From the checkpoint's calibration.
    rounds_inputs: bool = True  # Only Qwen's routed experts and head can do without.


@dataclass(frozen=True)
class Naming:
    """How a model's layers are named. A layer's name is its matrix's without ".weight"."""

    joined: Sequence[str]  # Each pattern matches the ends of the names that become one node.
    alias: Callable[[str], str]  # Another name that --keep knows a layer by.
    examples: str

    def settle(
        self, wanted: Mapping[str, WeightFormat], keep: Iterable[str], weights: Weights
    ) -> dict[str, Layer]:
        """Raises the formats as `keep` says, and those of one node to the highest among them."""
        formats = dict(wanted)
        for rule in keep:
            names, least = self._kept(rule, formats)
            formats |= {name: highest([formats[name], least]) for name in names}
        layers: dict[str, Layer] = {}
        for group in self._groups(formats):
            shared = highest(formats[name] for name in group)
            stored = {name: weights.storage(f"{name}.weight") for name in group}
            carried = {n for n, x in stored.items() if x.usable and x.weight_format == shared}
            per_row = any(x.per_row and x.weight_format == shared for x in stored.values())
            layers |= {name: Layer(shared, name not in carried, per_row) for name in group}
        return layers

    def calibrate(self, layers: Mapping[str, Layer], weights: Weights) -> dict[str, Layer]:
        """Adds the checkpoint's static activation scales, to the layers that keep its format."""
        result = dict(layers)
        for group in self._groups(layers):
            keys, shared = [f"{name}.weight" for name in group], layers[group[0]].weight_format
            if shared != "bf16" and all(weights.storage(x).weight_format == shared for x in keys):
                bounds = [weights.tensors[key].input_bound() or 0.0 for key in keys]
                if all(bounds):
                    result |= {n: replace(layers[n], input_bound=max(bounds)) for n in group}
        return result

    def _groups(self, layers: Iterable[str]) -> list[list[str]]:
        groups: dict[str, list[str]] = {}
        for layer in layers:
            node = layer
            for index, pattern in enumerate(self.joined):
                node = re.sub(pattern, str(index), node)
            groups.setdefault(node, []).append(layer)
        return list(groups.values())

    def _kept(self, rule: str, layers: Iterable[str]) -> tuple[list[str], WeightFormat]:
        pattern, _, least = rule.lower().partition("=")
        if least not in ("", "fp8", "bf16"):
            raise Error(f"--keep {rule}: {least!r} is not a higher precision. Use fp8 or bf16.")
        pattern = f"{pattern.rstrip('.')}.*"
        names = [
            x for x in layers if any(fnmatchcase(f"{n}.", pattern) for n in (x, self.alias(x)))
        ]
        if not names:
            raise Error(
                f"--keep {rule} matches none of the layers that can be quantised. "
                f"Match names such as {self.examples}."
            )
        return names, "fp8" if least == "fp8" else "bf16"


def highest(formats: Iterable[WeightFormat]) -> WeightFormat:
    return max(formats, key=_LOW_TO_HIGH.index)


def commonest_quantised(formats: Iterable[WeightFormat]) -> WeightFormat | None:
    counts = Counter(x for x in formats if x != "bf16")
    return counts.most_common(1)[0][0] if counts else None


def count_routes(layers: Mapping[str, Layer], weights: Weights) -> Counter[str]:
    """How many layers take each way from their stored format to the bundle's, in words."""
    routes: Counter[str] = Counter()
    for name, layer in layers.items():
        stored = weights.storage(f"{name}.weight").weight_format
        if not layer.rounded:
            routes[f"{stored} carried over bit for bit"] += 1
        elif "bf16" not in (stored, layer.weight_format):
            routes[f"{layer.weight_format} rounded a second time, from {stored}"] += 1
        else:
            routes[layer.weight_format + f" from {stored}" * (stored != "bf16")] += 1
    return routes


def check_rounding_options(
    args: argparse.Namespace, layers: Iterable[Layer], models: Iterable[Weights]
) -> None:
    """Refuses those that would have no effect."""
    if args.scale_search and not any(x.weight_format == "nvfp4" and x.rounded for x in layers):
        raise Error(
            "--scale-search improves rounding to NVFP4, and this export rounds no layer to NVFP4. "
            "Use it with --precision nvfp4 and an unquantised checkpoint, or leave it out."
        )
    stored = (weights.storage(key).weight_format for weights in models for key in weights.shapes)
    if args.nvfp4_convention and "nvfp4" not in stored:
        raise Error(
            "--nvfp4-convention says how to read NVFP4, and this checkpoint holds none. "
            "Leave it out."
        )
