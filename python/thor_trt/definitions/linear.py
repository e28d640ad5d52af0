"""The definitions of the linear ops. Shards only order the work, so they do not appear."""

from __future__ import annotations

from collections.abc import Mapping

import torch
from torch import Tensor

from thor_trt import formats
from thor_trt.contracts import Fp8DualGemm, FusedLinear, Nvfp4SplitNFfn
from thor_trt.definitions.matmul import (
    gelu,
    has_few_rows,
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
    in_bf16 = not op.rounds_inputs or (has_few_rows(x) and not op.has_lora)
    y = linear(x, tensors, op.weight_format, arithmetic, bound=bound, in_bf16=in_bf16)

    if op.epilogue == "gelu":
        y = gelu(y)
    elif op.epilogue == "residual":
        y = tensors["residual"] + y
    elif op.epilogue == "gated_residual":
        y = tensors["residual"] + modulation_row(tensors, op.gate_row) * y
    if not op.has_side:
        return [y.bfloat16()]
    side_y = linear(x, tensors, "bf16", "exact" if arithmetic == "exact" else "bf16", "side_")
    return [y.bfloat16(), side_y.bfloat16()]


def nvfp4_split_n_ffn(
    op: Nvfp4SplitNFfn, tensors: Mapping[str, Tensor], arithmetic: str | None
) -> list[Tensor]:
    x = modulated_norm(tensors, op.epsilon, op.shift_row, op.scale_row)
    # Cauchy-Schwarz. It overshoots by about four of E4M3's fifteen binades.
    row_norm, largest_bias = tensors["hidden_bound"]
    bound = x.norm(dim=-1, keepdim=True) * row_norm + largest_bias
    hidden = gelu(linear(x, tensors, "nvfp4", arithmetic, "up_", tensors.get("input_bound")))
    y = linear(hidden, tensors, "nvfp4", arithmetic, "down_", bound)
    return [(tensors["x"] + modulation_row(tensors, op.gate_row) * y).bfloat16()]


def fp8_dual_gemm(
    op: Fp8DualGemm, tensors: Mapping[str, Tensor], arithmetic: str | None
) -> list[Tensor]:
    x = tensors["x"].float()
    if op.norm == "rms":
        x = rms_norm(x, tensors["norm_weight"], op.epsilon)
    bound = tensors.get("input_bound")
    gate, up = (
        linear(x, tensors, op.weight_format, arithmetic, prefix, bound, in_bf16=has_few_rows(x))
        for prefix in ("gate_", "up_")
    )
    y = (gelu(gate) if op.activation == "gelu" else torch.nn.functional.silu(gate)) * up
    if op.output_format == "bf16":
        return [y.bfloat16()]
    units = formats.round_to_e4m3(y * (1 / tensors["output_scale"]))
    return [units.to(torch.float8_e4m3fn).view(torch.int8)]
