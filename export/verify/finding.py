"""How far a part of a bundle is from its library's model, and how far it may be."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

BF16_MULTIPLE = 2.5  # Of the error that the library itself has in BF16.


@dataclass(frozen=True)
class Finding:
    error: float
    limit: float
    rule: str

    @property
    def passed(self) -> bool:
        return self.error <= self.limit  # False for NaN.

    def report(self, subject: str) -> bool:
        line = f"{subject}: error {self.error:.3g}, limit {self.limit:.3g} ({self.rule})"
        return report(self.passed, line)


def report(passed: bool, line: str) -> bool:
    print(f"{'ok  ' if passed else 'FAIL'} {line}", flush=True)
    return passed


def conclude(verdicts: Sequence[bool], library: str) -> bool:
    print(
        f"The bundle matches {library}."
        if all(verdicts)
        else f"The bundle does not match {library}. It is damaged, or from another checkpoint."
    )
    return all(verdicts)


def library_device(backend: str) -> str:
    """Where the library's model runs. The backend `tensorrt` needs no CUDA build of torch."""
    return "cuda" if backend != "reference" and torch.cuda.is_available() else "cpu"


def relative_error(actual: Tensor, exact: Tensor) -> float:
    return float((actual.double() - exact.double()).norm() / exact.double().norm())
