"""The attention plugin in FP8 with every block kept, against cuDNN's attention alone in BF16."""

from __future__ import annotations

import math
from collections.abc import Iterator

from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from benchmarks.common.floors import moving, plugin_demand, with_floor
from benchmarks.common.row import Row
from benchmarks.common.timing import compare, randn, relative_error, require_gpu
from benchmarks.runner.link import reported
from benchmarks.wan.sampled_attention import defined_rows, sampled_attention
from benchmarks.wan.wan_sizes import HEADS, TOKENS, reserve_rows, sizes
from tests.plugins.ops import cases, harness, trained_heads
from thor_trt import definitions
from thor_trt.contracts import HEAD_WIDTH, SparseAttention
from thor_trt.kernels import native

_MAIN_ROW = "dense_attention"
_CHECKED_QUERIES = slice(9000, 9256)


@reported
def run() -> Iterator[Row]:
    require_gpu()
    for size in sizes("dense_attention"):
        row = _measure(*size)
        yield row.with_details(errors=_trained_errors(size[1])) if row.name == _MAIN_ROW else row


def _measure(name: str, grid: tuple[int, ...]) -> Row:
    reserve_rows(grid, 12)
    tokens = math.prod(grid)
    op, inputs = cases.attention_case((1, *grid), HEADS, kept=0, device="cuda")
    (y,) = native.run(op, inputs)
    error = (_error if tokens <= TOKENS else _sampled_error)(op, inputs, y)
    q, k, v = (randn(1, tokens, HEADS, HEAD_WIDTH).transpose(1, 2) for _ in range(3))
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        row = compare(
            name,
            lambda: native.run(op, inputs),
            "cuDNN, BF16",
            lambda: scaled_dot_product_attention(q, k, v),
            error,
        )
    return with_floor(row, plugin_demand(op, inputs) + moving(inputs[0], y))


def _trained_errors(grid: tuple[int, ...]) -> dict[str, float]:
    errors = {}
    for trait, limit in trained_heads.ERROR_LIMITS.items():
        case = trained_heads.trained_case(trait, grid, HEADS, device="cuda")
        errors[trait] = trained_heads.error_from_fp32(case, native.run(*case)[0], _CHECKED_QUERIES)
        if not errors[trait] < limit:
            raise AssertionError(f"the error on {trait} heads is {errors[trait]:.3f}, over {limit}")
    return errors


def _error(op: SparseAttention, inputs: list[Tensor], y: Tensor) -> float:
    harness.assert_matches(op, inputs, [y], op.precision)
    return relative_error(y, definitions.run(op, inputs, "exact")[0])


def _sampled_error(op: SparseAttention, inputs: list[Tensor], y: Tensor) -> float:
    with sampled_attention():
        harness.assert_close(*defined_rows(y, definitions.run(op, inputs)[0]), op.precision)
        return relative_error(*defined_rows(y, definitions.run(op, inputs, "exact")[0]))
