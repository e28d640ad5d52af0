"""The definition of `FusedLinear`."""

from __future__ import annotations

from collections.abc import Mapping

from torch import Tensor

from thor_trt.contracts import FusedLinear
from thor_trt.definitions.matmul import (
    gelu,
    layer_norm,
    linear,
    modulated_norm,
    modulation_row,
    rms_norm,
)


def fused_linear(
    op: FusedLinear, tensors: Mapping[str, Tensor], arithmetic: str | None
) -> list[Tensor]:
    x = tensors["x"].float()
    if op.norm == "plain":
        x = layer_norm(x, op.epsilon)
    elif op.norm == "affine":
        x = layer_norm(x, op.epsilon) * tensors["norm_weight"] + tensors["norm_bias"]
    elif op.norm == "modulated":
        x = modulated_norm(tensors, op.epsilon, op.shift_row, op.scale_row)
    elif op.norm == "rms":
        x = rms_norm(x, tensors["norm_weight"], op.epsilon)

    bound = tensors.get("input_bound")
    y = linear(x, tensors, op.weight_format, arithmetic, bound=bound, has_gemv=True)

    if op.epilogue == "gelu":
        y = gelu(y)
    elif op.epilogue == "residual":
        y = tensors["residual"] + y
    elif op.epilogue == "gated_residual":
        y = tensors["residual"] + modulation_row(tensors, op.gate_row) * y
    return [y.bfloat16()]
