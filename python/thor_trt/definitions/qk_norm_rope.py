"""The definition of `QkNormRope`, and the parts of it that `SparseAttention` shares."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from thor_trt.contracts import HEAD_WIDTH, QkNormRope

ROPE_PAIRS = (22, 21, 21)  # Of a head's 64 pairs: frame, row, column.


def rope_angles(grid: Sequence[int], theta: float, device: torch.device) -> Tensor:
    """[tokens, 64] in FP64."""
    axes = [torch.arange(size, dtype=torch.float64, device=device) for size in grid]
    angles = []
    for position, pairs in zip(torch.meshgrid(*axes, indexing="ij"), ROPE_PAIRS, strict=True):
        exponents = torch.arange(pairs, dtype=torch.float64, device=device) / pairs
        angles.append(position.reshape(-1, 1) * theta**-exponents)
    return torch.cat(angles, -1)


def split_heads(x: Tensor, offset: int, heads: int) -> Tensor:
    """Columns of `x` [B, ..., C] as [B, heads, tokens, 128]."""
    columns = x.flatten(1, -2)[..., offset : offset + heads * HEAD_WIDTH]
    return columns.unflatten(-1, (heads, HEAD_WIDTH)).transpose(1, 2)


def join_heads(y: Tensor, like: Tensor) -> Tensor:
    """[B, heads, tokens, 128] as BF16 [B, ..., heads * 128], with the token axes of `like`."""
    return y.transpose(1, 2).reshape(*like.shape[:-1], y.shape[1] * HEAD_WIDTH).bfloat16()


def norm_across_heads(x: Tensor, gain: Tensor, epsilon: float) -> Tensor:
    rows = x.float().transpose(1, 2).flatten(2)
    rows = torch.nn.functional.rms_norm(rows, gain.shape, gain.float(), epsilon)
    return split_heads(rows, 0, x.shape[1])


def rotate(x: Tensor, grid: Sequence[int], theta: float) -> Tensor:
    angles = rope_angles(grid, theta, x.device)
    cos, sin = angles.cos().float(), angles.sin().float()
    a, b = x[..., 0::2], x[..., 1::2]
    return torch.stack((a * cos - b * sin, a * sin + b * cos), -1).flatten(-2)


def qk_norm_rope(
    op: QkNormRope, tensors: Mapping[str, Tensor], arithmetic: str | None
) -> list[Tensor]:
    x = tensors["x"]
    y = x.clone(memory_format=torch.contiguous_format)
    for offset, gain in (op.query_offset, "query_gain"), (op.key_offset, "key_gain"):
        normed = norm_across_heads(split_heads(x, offset, op.heads), tensors[gain], op.epsilon)
        split_heads(y, offset, op.heads).copy_(rotate(normed, x.shape[1:4], op.rope_theta))
    return [y]
