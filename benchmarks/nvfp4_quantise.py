"""Norm, modulation and packing to NVFP4, the pass in front of Thor's GEMMs, against a copy."""

from __future__ import annotations

from benchmarks.row import Row
from benchmarks.timing import compare, copy_moving, randn, relative_error, require_gpu
from benchmarks.wan_sizes import TOKENS, WIDTH
from tests.ops import quantiser

_LIMIT = 0.002  # Only values on a rounding boundary may differ.


def run() -> list[Row]:
    require_gpu()
    x, modulation = randn(TOKENS, WIDTH), randn(2, 2, WIDTH).float() / 4
    launch, outputs = quantiser.prepare(x, modulation)
    launch()
    expected = quantiser.decode(*quantiser.define(x, modulation))
    error = relative_error(quantiser.decode(*outputs), expected, _LIMIT)
    moved = x.nbytes + sum(output.nbytes for output in outputs)
    return [compare("nvfp4_quantise", launch, "a copy", copy_moving(moved), error)]
