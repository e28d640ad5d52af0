"""The whole FFN plugin against the same region compiled by PyTorch with FP8 GEMMs."""

from __future__ import annotations

from collections.abc import Iterator

from benchmarks.common.row import Row
from benchmarks.runner.link import reported
from benchmarks.wan.ffn_vs_bf16 import measure
from benchmarks.wan.wan_sizes import sizes


@reported
def run() -> Iterator[Row]:
    for name, grid in sizes("ffn_vs_fp8"):
        yield measure(name, fp8=True, grid=grid)
