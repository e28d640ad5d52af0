"""A graph without its weights, and the recipes that fill it from a checkpoint."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import onnx
from torch import Tensor


@dataclass(frozen=True)
class Copied:
    """Checkpoint tensors joined along axis 0, then cast and reshaped to match the initializer."""

    initializer: str
    keys: tuple[str, ...]
    arrange: Callable[[Tensor], Tensor] | None = None  # First done to each whole tensor, in FP32.


@dataclass(frozen=True)
class Quantised:
    """Matrices of one shape joined along axis 0, each with a global scale of its own.

    The string fields name initializers; `thor_trt.contracts.weight_ports` gives their layouts.
    """

    keys: tuple[str, ...]
    weight_format: Literal["fp8", "nvfp4"]
    weight: str
    global_scales: str
    block_scales: str | None = None
    hidden_bound: str | None = None  # Bounds the layer's outputs; it also needs the bias.
    bias_key: str | None = None
    per_row: bool = False  # `global_scales` has an entry for each row, not for each matrix.


Recipe = Copied | Quantised


@dataclass(frozen=True)
class Plan:
    """An initializer that a recipe names has its type and shape but no data; others are inline."""

    model: onnx.ModelProto
    recipes: tuple[Recipe, ...]

    def outline(self) -> onnx.ModelProto:
        """The model as it is read from a bundle without its data."""
        model = onnx.ModelProto()
        model.CopyFrom(self.model)
        for tensor in model.graph.initializer:
            if not tensor.raw_data:
                tensor.data_location = onnx.TensorProto.EXTERNAL
        return model
