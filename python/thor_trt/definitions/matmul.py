"""A matrix product in each arithmetic, and the norm in front of it."""

from __future__ import annotations

from collections.abc import Mapping

import torch
from torch import Tensor

from thor_trt import formats
from thor_trt.contracts import GEMV_ROWS, WeightFormat
from thor_trt.contracts.linear import LORA_RANK
from thor_trt.errors import Error

# The first of each is Thor's.
ARITHMETICS = {"bf16": ("bf16",), "fp8": ("w8a8",), "nvfp4": ("w4a4", "w4a8")}
SMALLEST_BOUND = 2.0**-60  # Keeps the reciprocal of an all-zero row's scale finite.


def modulation_row(tensors: Mapping[str, Tensor], row: int) -> Tensor:
    """One row of table plus modulation, shaped to broadcast over `x`."""
    summed = (tensors["modulation_table"] + tensors["modulation"])[:, :, row]
    batch, groups, width = summed.shape
    return summed.view(batch, groups, *[1] * (tensors["x"].ndim - 3), width)


def layer_norm(x: Tensor, epsilon: float) -> Tensor:
    return torch.nn.functional.layer_norm(x.float(), x.shape[-1:], eps=epsilon)


def rms_norm(x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    x = x.float()
    return x * (x.square().mean(-1, keepdim=True) + epsilon).rsqrt() * weight


def modulated_norm(
    tensors: Mapping[str, Tensor], epsilon: float, shift_row: int, scale_row: int
) -> Tensor:
    scale, shift = modulation_row(tensors, scale_row), modulation_row(tensors, shift_row)
    return layer_norm(tensors["x"], epsilon) * (1 + scale) + shift


def row_scales(x: Tensor, arithmetic: str, bound: Tensor | None = None) -> Tensor:
    """What a quantised row's codes are multiplied by. It is from the row's bound or maximum."""
    bound = (x.abs().amax(-1, keepdim=True) if bound is None else bound).clamp(min=SMALLEST_BOUND)
    return bound * (1 / (formats.E4M3_MAX * (formats.E2M1_MAX if arithmetic == "w4a4" else 1)))


def quantise_rows(x: Tensor, arithmetic: str, bound: Tensor | None = None) -> Tensor:
    """`x` [M, K] as the tensor cores see it."""
    if arithmetic == "exact":
        return x
    if arithmetic == "bf16":
        return x.bfloat16().float()
    scale = row_scales(x, arithmetic, bound)
    if arithmetic == "w4a4":
        return formats.decode_nvfp4(*formats.encode_nvfp4(x, 1 / scale)) * scale
    return formats.round_to_e4m3(x * (1 / scale)) * scale


def decode_weight(
    tensors: Mapping[str, Tensor], weight_format: WeightFormat, arithmetic: str, prefix: str = ""
) -> Tensor:
    """The [N, K] matrix in FP32, as the tensor cores see it."""
    weight = tensors[f"{prefix}weight"]
    if weight_format == "bf16":
        return weight.float()
    if weight_format == "fp8":
        values = formats.decode_e4m3(weight)
    else:
        values = formats.decode_nvfp4(weight, tensors[f"{prefix}block_scales"])
    if arithmetic == "w4a8":
        values = formats.round_to_e4m3(values * (1 / formats.E2M1_MAX)) * formats.E2M1_MAX
    scales = tensors[f"{prefix}global_scales"]
    return (values.unflatten(0, (len(scales), -1)) * scales.view(-1, 1, 1)).flatten(0, 1)


def low_rank_term(
    x: Tensor, tensors: Mapping[str, Tensor], arithmetic: str, prefix: str, bound: Tensor | None
) -> Tensor:
    """quantise(x) @ down.T @ up.T. The second product is in BF16, in the units of a GEMM's sums."""
    entries, factors = tensors[f"{prefix}lora"], tensors["lora_factors"]
    rows, y = (
        quantise_rows(x, arithmetic, bound),
        x.new_zeros(len(x), len(tensors[f"{prefix}weight"])),
    )
    row_units, column_units = x.new_ones(1), x.new_ones(y.shape[1], 1)
    if arithmetic not in ("bf16", "exact"):
        row_units = row_scales(x, arithmetic, bound) * (
            formats.E2M1_MAX if arithmetic == "w4a8" else 1
        )
        scales = tensors[f"{prefix}global_scales"].clamp(min=SMALLEST_BOUND)
        column_units = scales.repeat_interleave(y.shape[1] // len(scales)).unsqueeze(1)

    def rounded(values: Tensor, units: Tensor) -> Tensor:
        return values if arithmetic == "exact" else (values * (1 / units)).bfloat16() * units

    parts = y.chunk(len(entries), 1), column_units.chunk(len(entries)), entries.tolist()
    for part, units, (rank, start) in zip(*parts, strict=True):
        middle = start + rank * rows.shape[1]
        end = middle + rank * part.shape[1]
        fits = start >= 0 and start % LORA_RANK.step == 0 and end <= len(factors)
        if rank > 0 and LORA_RANK.takes(rank) and fits:
            down, up = factors[start:middle].view(rank, -1), factors[middle:end].view(-1, rank)
            part += rounded(rows @ down.float().T, row_units) @ rounded(up.float(), units).T
    return y


def has_few_rows(x: Tensor) -> bool:
    return x.shape[:-1].numel() <= GEMV_ROWS


def linear(
    x: Tensor,
    tensors: Mapping[str, Tensor],
    weight_format: WeightFormat,
    arithmetic: str | None,
    prefix: str = "",
    bound: Tensor | None = None,
    in_bf16: bool = False,
) -> Tensor:
    """quantise(x) @ weight.T + bias in FP32. `bound` [..., 1] or [1] limits the rows of `x`.

    With `in_bf16`, the rows meet the exact weights in BF16, as in the GEMV.
    """
    allowed = ARITHMETICS[weight_format]
    arithmetic = arithmetic or allowed[0]
    if arithmetic not in (*allowed, "exact") and not (in_bf16 and arithmetic == "bf16"):
        raise Error(f"{weight_format} weights have no arithmetic {arithmetic!r}; use {allowed}.")
    if in_bf16 and arithmetic != "exact":
        arithmetic = "bf16"
    row_bounds = None if bound is None else bound.reshape(-1, 1)
    rows = quantise_rows(x.reshape(-1, x.shape[-1]), arithmetic, row_bounds)
    y = rows @ decode_weight(tensors, weight_format, arithmetic, prefix).T
    if f"{prefix}lora" in tensors and tensors[f"{prefix}lora"].any():
        y += low_rank_term(x.reshape(-1, x.shape[-1]), tensors, arithmetic, prefix, row_bounds)
    if f"{prefix}bias" in tensors:
        y += tensors[f"{prefix}bias"].float()
    return y.view(*x.shape[:-1], y.shape[-1])


def gelu(x: Tensor) -> Tensor:
    return torch.nn.functional.gelu(x, approximate="tanh")
