"""The definition of `Nvfp4SplitNFfn`. Shards only order the work, so they do not appear."""

from __future__ import annotations

from collections.abc import Mapping

from torch import Tensor

from thor_trt.contracts import Nvfp4SplitNFfn
from thor_trt.definitions.matmul import gelu, linear, modulated_norm, modulation_row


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
