"""A convolution's weights as `VideoConv` takes them, and back.

Each tap is stored as matrices of 32 input channels, just as the tensor cores read them from shared
memory, so that one bulk copy loads one. The four vectors of 8 channels in row r are swizzled: that
of index i is at i ^ (r // 2 % 4). Of each 32 rows, row 8a + 2b + c has output channel 8b + 2a + c,
which leaves each thread with eight neighbouring channels.
"""

from __future__ import annotations

import functools

import torch
from torch import Tensor
from torch.nn import functional

from thor_trt.contracts.video import CHANNEL_STEP, WEIGHT_GROUP, VideoConv


def pack(op: VideoConv, weight: Tensor) -> Tensor:
    """From PyTorch's [outputs, inputs, time_taps, taps, taps]. It keeps the type.

    For `double_rate` the outputs are those of the first frame, then those of the second. There may
    be fewer than the op's, and the rest are then zero. Round to BF16 afterwards: `double_size` adds
    taps together.
    """
    if op.resample == "double_size":
        phases = [_merge_taps(_merge_taps(weight, 3, i), 4, j) for i in range(2) for j in range(2)]
    else:
        phases = list(weight.chunk(op.phases))
    taps = torch.stack(phases).permute(0, 3, 4, 5, 1, 2).flatten(0, 3)
    _, groups, rows, _ = op.weight_shape(weight.shape[1])
    taps = functional.pad(taps, (0, -weight.shape[1] % WEIGHT_GROUP, 0, rows - taps.shape[1]))
    matrices = taps.unflatten(2, (groups, WEIGHT_GROUP)).transpose(1, 2)
    return _permuted(matrices, _order(weight.device).argsort())


def unpack(op: VideoConv, packed: Tensor, inputs: int) -> Tensor:
    """[phases * channels, inputs, *op.kernel]"""
    taps = _permuted(packed, _order(packed.device)).transpose(1, 2).flatten(2)
    taps = taps[:, : op.channels, :inputs].unflatten(0, (op.phases, *op.kernel))
    return taps.permute(0, 4, 5, 1, 2, 3).flatten(0, 1)


def _merge_taps(weight: Tensor, axis: int, phase: int) -> Tensor:
    """Once pixels are repeated, two of the three taps along a side read the same one."""
    return torch.stack([x.sum(axis) for x in weight.tensor_split([1 + phase], axis)], axis)


def _permuted(matrices: Tensor, order: Tensor) -> Tensor:
    vectors = matrices.reshape(-1, len(order), CHANNEL_STEP)
    return vectors.index_select(1, order).view(matrices.shape)


@functools.cache
def _order(device: torch.device) -> Tensor:
    """Where each vector of a 32x32 matrix is stored."""
    channel, vector = torch.arange(WEIGHT_GROUP, device=device)[:, None], torch.arange(4)
    row = channel // 2 % 4 * 8 + channel // 8 * 2 + channel % 2
    return (4 * row + (vector.to(device) ^ row // 2 % 4)).flatten()
