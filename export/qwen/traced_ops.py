"""The ops of the traced model as torch calls in FP32, for checking a region against a plugin."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from export.qwen.tracing import DELTA_RULE
from thor_trt.definitions.gated_delta_net import L2_EPSILON, delta_rule
from thor_trt.runtime.eager.standard_ops import STANDARD_OPS


def _conv(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    pads: Sequence[int] = (0, 0),
    strides: Sequence[int] = (1,),
    dilations: Sequence[int] = (1,),
    group: int = 1,
    kernel_shape: Sequence[int] = (),
) -> Tensor:
    bias = None if bias is None else bias.float()
    return functional.conv1d(functional.pad(x, pads), weight, bias, strides, 0, dilations, group)


def _attention(
    q: Tensor, k: Tensor, v: Tensor, is_causal: int = 0, scale: float | None = None, **heads: int
) -> Tensor:
    return functional.scaled_dot_product_attention(
        q, k, v, is_causal=bool(is_causal), scale=scale, enable_gqa=True
    )


def _delta_rule(q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, l2_norm: int) -> Tensor:
    if l2_norm:
        q, k = (x * (x.square().sum(-1, keepdim=True) + L2_EPSILON).rsqrt() for x in (q, k))
    heads, width = v.shape[2:]
    q, k = (x.repeat_interleave(heads // x.shape[2], 2) for x in (q * width**-0.5, k))
    sequences = zip(q, k, v, g, beta, strict=True)
    return torch.stack([delta_rule(torch.zeros(heads, width, width), *x) for x in sequences])


TRACED_OPS: dict[str, Callable[..., Any]] = STANDARD_OPS | {
    DELTA_RULE: _delta_rule,
    "Attention": _attention,
    "Cast": lambda x, to: x.float(),
    "CastLike": lambda x, like: x.float(),
    "Conv": _conv,
    "Exp": torch.exp,
    "Greater": torch.gt,
    "Neg": torch.neg,
    "Pow": torch.pow,
    "Reciprocal": torch.reciprocal,
    "ReduceMean": lambda x, axes, keepdims=1: x.mean(axes.tolist(), bool(keepdims)),
    "Softplus": functional.softplus,
    "Sqrt": torch.sqrt,
    "Tile": lambda x, repeats: x.repeat(repeats.tolist()),
    "Where": torch.where,
}
