"""How attention in `fp8` rounds its operands: Q and K to INT8, and V to E4M3."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from thor_trt.contracts import HEAD_WIDTH
from thor_trt.formats import E4M3_MAX, round_to_e4m3

INT8_MAX = 127
SMALLEST_BOUND = 2.0**-30  # Keeps the ratio of two blocks' scales finite.
_LANES, _LANE_CHANNELS = 8, 16  # How the kernels hold a head.


def hadamard(device: torch.device | str = "cpu") -> Tensor:
    """[128, 128] of 1 and -1, with orthogonal rows, in the order that is cheapest for a kernel."""

    def mix(x: Tensor, distance: int) -> Tensor:
        a, b = x.unflatten(-1, (-1, 2, distance)).unbind(-2)
        return torch.stack((a + b, a - b), -2).flatten(-3)

    x = torch.eye(HEAD_WIDTH, device=device).view(HEAD_WIDTH, _LANES, _LANE_CHANNELS)
    for distance in 1, 2, 4, 8:
        x = mix(x, distance)
    for distance in 1, 2, 4:
        kept, traded = x.chunk(2, -1)
        partners = torch.arange(_LANES, device=device) ^ distance
        x = mix(torch.cat((kept, traded[:, partners]), -1), _LANE_CHANNELS // 2)
    return x.flatten(1)


def _rotate_and_round(x: Tensor, axes: tuple[int, ...]) -> Tensor:
    """The rotation spreads outlier channels over the head, and leaves Q's product with K alone."""
    mixed = x @ hadamard(x.device)
    bound = mixed.abs().amax(axes, keepdim=True).clamp(min=SMALLEST_BOUND)
    return (mixed * (INT8_MAX / bound)).round() * (bound / (INT8_MAX * math.sqrt(HEAD_WIDTH)))


def round_queries(q: Tensor) -> Tensor:
    """[..., 128], rotated, with a scale for each query."""
    return _rotate_and_round(q, (-1,))


def round_keys(blocks: Tensor) -> Tensor:
    """[..., size, 128], rotated, with a scale for each block. Its pads must be zeros."""
    return _rotate_and_round(blocks, (-2, -1))


def round_keys_by_sixteen(blocks: Tensor) -> Tensor:
    """[..., 128, 128]. In each half of a block, pairs of keys that are 8 apart share a scale."""
    return _rotate_and_round(blocks.unflatten(-2, (2, 8, 4, 2)), (-4, -2, -1)).flatten(-5, -2)


def round_values(blocks: Tensor) -> Tensor:
    """[..., size, 128]. A block's scale is a power of 16, so that most blocks have the same."""
    least = blocks.abs().amax((-2, -1), keepdim=True).clamp(min=SMALLEST_BOUND) * (1 / E4M3_MAX)
    mantissa, exponent = torch.frexp(least)
    scale = least / mantissa * (1 << -exponent % 4)
    return round_to_e4m3(blocks / scale) * scale
