"""How far a part of a Wan bundle is from its library's model, and how far it may be."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

# Of the error that the library itself has, when it rounds what the bundle rounds.
BF16_MULTIPLE = 2.5
QUANTISED_MULTIPLE = 1.25


@dataclass(frozen=True)
class Finding:
    error: float
    limit: float
    rule: str

    @property
    def passed(self) -> bool:
        return self.error <= self.limit  # False for NaN.


def library_device(backend: str) -> str:
    """Where the library's model runs. The backend `tensorrt` needs no CUDA build of torch."""
    return "cuda" if backend != "reference" and torch.cuda.is_available() else "cpu"


def relative_error(actual: Tensor, exact: Tensor) -> float:
    return float((actual.double() - exact.double()).norm() / exact.double().norm())
