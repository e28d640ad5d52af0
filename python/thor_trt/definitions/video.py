"""The definitions of `VideoConv` and `VideoActivation`."""

from __future__ import annotations

from collections.abc import Mapping

import torch
from torch import Tensor
from torch.nn import functional

from thor_trt import video_weights
from thor_trt.contracts.video import VideoActivation, VideoConv, VideoOp


def video_conv(
    op: VideoConv, tensors: Mapping[str, Tensor], arithmetic: str | None
) -> list[Tensor]:
    x = tensors["x"]
    seen, frames = (_seen(tensors["x_position"]), op.frames) if op.frames else (0, len(x))
    known = min(seen, op.past)
    x = x[_slots(x, seen - known, known + frames)].float()
    halves = op.resample == "half_size"
    x = functional.pad(x, (0, 0, 0, 2 * halves, 0, 2 * halves, op.past - known, 0))
    # A frame's time taps become channels, since processors are much faster at 2-D convolutions.
    windows = x.unfold(0, op.time_taps, 1 + (op.resample == "half_rate")).movedim(-1, 3).flatten(3)
    weight = video_weights.unpack(op, tensors["weight"], x.shape[-1]).transpose(1, 2).flatten(1, 2)
    sums = functional.conv2d(
        windows.movedim(-1, 1),
        weight.float(),
        tensors["bias"].flatten(),
        stride=1 + halves,
        padding=0 if halves else op.taps // 2,
    )
    phases = sums.movedim(1, -1).chunk(op.phases, -1)
    if op.resample == "double_size":
        lines = [_interleave(a[:, :, :-1], b[:, :, 1:], 2) for a, b in (phases[:2], phases[2:])]
        return _finish(op, _interleave(lines[0][:, :-1], lines[1][:, 1:], 1), tensors)
    sums = _interleave(phases[0], phases[1], 0) if op.resample == "double_rate" else phases[0]
    return _finish(op, sums, tensors)


def video_activation(
    op: VideoActivation, tensors: Mapping[str, Tensor], arithmetic: str | None
) -> list[Tensor]:
    x = tensors["x"].float()
    if op.residual == "repeated":
        x = x + _repeated(tensors["residual"], x, op.time_factor)
    elif op.residual == "averaged":
        x = x + _averaged(tensors["residual"], x, op.time_factor)
    return _finish(op, x, tensors)


def _finish(op: VideoOp, sums: Tensor, tensors: Mapping[str, Tensor]) -> list[Tensor]:
    seen = _seen(tensors["position"]) if "position" in tensors else 0
    if op.residual == "plain":
        sums = sums + tensors["residual"]
    elif op.residual == "ring":
        sums = sums + tensors["residual"][_slots(tensors["residual"], seen, len(sums))]
    y = sums.relu() if op.activation == "relu" else sums
    if "gain" in tensors:
        y = functional.normalize(y, dim=-1) * tensors["gain"]
    y = (functional.silu(y) if op.activation == "norm_silu" else y).bfloat16()
    if op.has_cache:
        y = tensors["cache"].index_copy(0, _slots(tensors["cache"], seen, len(y)), y)
    return [y, sums.bfloat16()] if op.keeps_sums else [y]


def _seen(position: Tensor) -> int:
    return max(int(position), 0)


def _slots(ring: Tensor, first: int, count: int) -> Tensor:
    return torch.arange(first, first + count, device=ring.device) % len(ring)


def _interleave(even: Tensor, odd: Tensor, axis: int) -> Tensor:
    return torch.stack([even, odd], axis + 1).flatten(axis, axis + 1)


def _repeated(small: Tensor, like: Tensor, times: int) -> Tensor:
    blocks = small.repeat_interleave(like.shape[-1] * times * 4 // small.shape[-1], -1)
    blocks = blocks.unflatten(-1, (-1, times, 2, 2)).permute(0, 4, 1, 5, 2, 6, 3)
    return blocks.reshape(-1, *like.shape[1:])[-len(like) :]


def _averaged(large: Tensor, like: Tensor, times: int) -> Tensor:
    (frames, rows, columns, _), step = like.shape, large.shape[1] // like.shape[1]
    large = functional.pad(large.float(), (0, 0, 0, 0, 0, 0, -len(large) % times, 0))
    blocks = large.view(frames, times, rows, step, columns, step, -1).permute(0, 2, 4, 6, 1, 3, 5)
    return blocks.reshape(*like.shape, -1).mean(-1)
