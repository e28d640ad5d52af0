"""The attention plugin in FP8 with every block kept, against cuDNN's attention alone in BF16."""

from __future__ import annotations

from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from benchmarks.row import Row
from benchmarks.timing import compare, randn, relative_error, require_gpu
from benchmarks.wan_sizes import GRID, HEADS, TOKENS
from tests.ops import cases, harness
from thor_trt import definitions, native
from thor_trt.contracts import HEAD_WIDTH


def run() -> list[Row]:
    require_gpu()
    op, inputs = cases.attention_case((1, *GRID), HEADS, kept=0, device="cuda")
    outputs = native.run(op, inputs)
    harness.assert_matches(op, inputs, outputs, op.precision)
    error = relative_error(outputs[0], definitions.run(op, inputs, "exact")[0])
    q, k, v = (randn(1, TOKENS, HEADS, HEAD_WIDTH).transpose(1, 2) for _ in range(3))
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        row = compare(
            "dense_attention",
            lambda: native.run(op, inputs),
            "cuDNN, BF16",
            lambda: scaled_dot_product_attention(q, k, v),
            error,
        )
    return [row]
