"""The whole FFN plugin against the same region compiled by PyTorch with FP8 GEMMs."""

from __future__ import annotations

from benchmarks.ffn_vs_bf16 import measure
from benchmarks.row import Row


def run() -> list[Row]:
    return [measure("ffn_vs_fp8", fp8=True)]
