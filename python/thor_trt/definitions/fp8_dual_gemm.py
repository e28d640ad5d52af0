"""The definition of `Fp8DualGemm`."""

from __future__ import annotations

from collections.abc import Mapping

import torch
from torch import Tensor

from thor_trt import formats
from thor_trt.contracts import Fp8DualGemm
from thor_trt.definitions.matmul import gelu, linear, rms_norm


def fp8_dual_gemm(
    op: Fp8DualGemm, tensors: Mapping[str, Tensor], arithmetic: str | None
) -> list[Tensor]:
    x = tensors["x"].float()
    if op.norm == "rms":
        x = rms_norm(x, tensors["norm_weight"], op.epsilon)
    gate, up = (
        linear(x, tensors, "fp8", arithmetic, prefix, tensors.get("input_bound"), has_gemv=True)
        for prefix in ("gate_", "up_")
    )
    y = (gelu(gate) if op.activation == "gelu" else torch.nn.functional.silu(gate)) * up
    if op.output_format == "bf16":
        return [y.bfloat16()]
    units = formats.round_to_e4m3(y * (1 / tensors["output_scale"]))
    return [units.to(torch.float8_e4m3fn).view(torch.int8)]
