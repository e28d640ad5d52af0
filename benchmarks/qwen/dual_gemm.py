"""The dual GEMM against two GEMMs and SwiGLU, both from BF16 rows."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from benchmarks.common.floors import moving, plugin_demand, with_floor
from benchmarks.common.row import Row
from benchmarks.common.timing import captured, compare, relative_error, require_gpu
from benchmarks.runner.gpu import reserve_memory
from benchmarks.runner.link import reported
from tests.plugins.ops import harness
from tests.plugins.ops.cases import named, ordered
from tests.plugins.ops.fp8_dual_gemm_cases import dual_gemm_case
from thor_trt import definitions, formats
from thor_trt.contracts import Fp8DualGemm, FusedLinear
from thor_trt.kernels import native

TOKENS, HIDDEN, WIDTH = 4096, 14336, 4096
DENSE_HIDDEN, DENSE_WIDTH = 17408, 5120  # The 27B model's.


def in_fp8() -> Row:
    op, inputs = dual_gemm_case((TOKENS,), WIDTH, HIDDEN, device="cuda")
    outputs = native.run(op, inputs)
    harness.assert_matches(op, inputs, outputs, "w8a8")
    (exact,) = definitions.run(op, inputs, "exact")

    tensors = named(op, inputs)
    layers = [
        (tensors[f"{p}weight"].view(torch.float8_e4m3fn).T, tensors[f"{p}global_scales"][0])
        for p in ("gate_", "up_")
    ]
    one = torch.ones((), device="cuda")

    # The row scales are applied with SwiGLU, which leaves the GEMMs to cuBLASLt's fastest kernels.
    @torch.compile(dynamic=False)
    def peer(x: Tensor) -> Tensor:
        scales = x.float().abs().amax(-1, keepdim=True) / formats.E4M3_MAX
        rows = (x / scales).to(torch.float8_e4m3fn)
        gate, up = (
            torch._scaled_mm(rows, w, one, scale, out_dtype=torch.bfloat16, use_fast_accum=True)
            for w, scale in layers
        )
        return (torch.nn.functional.silu(gate * scales) * (up * scales)).bfloat16()

    relative_error(peer(inputs[0]), exact, limit=0.1)
    ours, theirs = captured(lambda: native.run(op, inputs)), captured(lambda: peer(inputs[0]))
    error = relative_error(outputs[0], exact)
    row = compare("dual_gemm", ours, "compiled FP8 GEMMs and SwiGLU", theirs, error)
    return with_floor(row, plugin_demand(op, inputs) + moving(inputs[0], *outputs))


def in_nvfp4(op: Fp8DualGemm, inputs: Sequence[Tensor]) -> Row:
    """PyTorch has no NVFP4 product on Hopper, so the peer's are our own."""
    tensors, single = named(op, inputs), FusedLinear("nvfp4", has_bias=0, norm="rms")
    halves = [
        ordered(single, {name.removeprefix(prefix): x for name, x in tensors.items()})
        for prefix in ("gate_", "up_")
    ]

    def peer() -> Tensor:
        gate, up = (native.run(*half)[0] for half in halves)
        return torch.nn.functional.silu(gate) * up

    (y,), (exact,) = native.run(op, inputs), definitions.run(op, inputs, "exact")
    harness.assert_matches(op, inputs, [y], native.tactic(op).arithmetic)
    relative_error(peer(), exact, limit=0.2)
    ours, name = captured(lambda: native.run(op, inputs)), f"dual_gemm_nvfp4_{len(y)}"
    row = compare(
        name, ours, "two FusedLinear and SwiGLU", captured(peer), relative_error(y, exact)
    )
    return with_floor(row, plugin_demand(op, inputs) + moving(inputs[0], y))


@reported
def run() -> Iterator[Row]:
    require_gpu()
    reserve_memory(5)
    yield in_fp8()
    op, (x, *weights) = dual_gemm_case(
        (2048,), DENSE_WIDTH, DENSE_HIDDEN, norm="rms", weight_format="nvfp4", device="cuda"
    )
    for rows in 1, 4, len(x):
        yield in_nvfp4(op, [x[:rows], *weights])
