"""Brings a checkpoint's matrix into a format: its own codes where they serve, else new ones."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from torch import Tensor

from export.checkpoints.weights import Weights
from export.rounding import quantise
from thor_trt.errors import Error

# Values that were FP8 and moved a little, as under a LoRA, would round back to where they were.
# With this scale they lie all along the gaps between the new codes, so more of the move counts.
_OFF_GRID_LARGEST_CODE = 333.0
_QUANTISERS: dict[str, Callable[[Tensor], quantise.QuantisedMatrix]] = {
    "fp8": quantise.quantise_fp8,
    "nvfp4": quantise.quantise_nvfp4,
}


@dataclass
class Rounding:
    """How matrices are rounded, and what that cost."""

    scale_search: bool = False
    errors: dict[str, float] = field(default_factory=dict)  # By key; none for codes carried over.

    def matrix(
        self, weights: Weights, key: str, weight_format: str, part: str
    ) -> quantise.QuantisedMatrix:
        tensor = weights.tensors[key]
        storage = tensor.storage
        same_format = storage.weight_format == weight_format
        if same_format and storage.usable:
            return tensor.quantised()
        values = tensor.values()
        with blaming(part, key):
            if same_format and storage.in_blocks:
                matrix = tensor.quantised()
            elif same_format and weight_format == "fp8":
                matrix = quantise.quantise_fp8(values, _OFF_GRID_LARGEST_CODE)
            elif self.scale_search and weight_format == "nvfp4":
                matrix = quantise.quantise_nvfp4(values, scale_search=True)
            else:
                matrix = _QUANTISERS[weight_format](values)
        self.errors[key] = quantise.rounding_error(matrix, values)
        return matrix


@contextmanager
def blaming(part: str, key: str) -> Iterator[None]:
    try:
        yield
    except quantise.NotFinite:
        raise Error(
            f"{key} of {part} holds NaN or infinity. Its training diverged, or the file was "
            "damaged since. Use an earlier checkpoint, or another copy."
        ) from None
