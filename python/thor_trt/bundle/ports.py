"""A graph's inputs and outputs, as backends see them without importing ONNX."""

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Port:
    """An input or an output of a graph. BF16 is `ml_dtypes.bfloat16`."""

    dtype: np.dtype
    shape: tuple[int | str, ...]  # A dynamic size has a name, such as "height" or "8*height".


def next_state(name: str) -> str:
    """The output, of a graph or of a plugin, that may share a buffer with the input `name`."""
    return f"next_{name}"
