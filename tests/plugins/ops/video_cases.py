"""Seeded inputs for the VAE's ops."""

import math
from functools import partial

import torch

from tests.plugins.ops.cases import normal, ordered
from thor_trt import video_weights
from thor_trt.contracts import VideoActivation, VideoConv


def _ending(randn, op, sums, position):
    frames, *others = sums
    return {
        "residual": randn(frames + (op.residual == "ring"), *others) / 2,
        "gain": (1 + randn(sums[-1]) / 4) * math.sqrt(sums[-1]),
        "cache": randn(frames + 2, *others),
        "position": torch.tensor([position], device=randn(1).device),
    }


def conv_case(shape=(2, 5, 9, 16), channels=24, *, seen=5, seed=0, device="cpu", **attributes):
    """`shape` is that of x, and `seen` its position if it is a ring."""
    op, randn = VideoConv(channels, **attributes), normal(seed, device)
    rows = channels * (1 + (op.resample == "double_rate"))
    weight = randn(rows, shape[-1], op.time_taps, op.taps, op.taps)
    tensors = {
        "x": randn(*shape) + 0.25,
        "weight": video_weights.pack(op, weight / math.sqrt(weight[0].numel())),
        "bias": randn(op.phases, channels) / 4,
        "x_position": torch.tensor([seen], device=device),
    }
    return ordered(op, tensors | _ending(randn, op, op.sums_shape(shape), seen + 2))


def activation_case(shape=(2, 6, 10, 16), source=None, *, seed=0, device="cpu", **attributes):
    """`source` is the shape of a resampled residual."""
    op, randn = VideoActivation(**attributes), normal(seed, device)
    tensors = {"x": randn(*shape) + 0.25, **_ending(randn, op, shape, 3)}
    return ordered(op, tensors | ({"residual": randn(*source)} if source else {}))


BLOCK_END = {"residual": "plain", "activation": "norm_silu", "keeps_sums": 1, "has_cache": 1}
EXAMPLES = {
    "video-conv": partial(conv_case, (4, 5, 9, 16), time_taps=3, frames=2, **BLOCK_END),
    "video-conv-larger": partial(conv_case, resample="double_size", activation="relu"),
    "video-activation": partial(activation_case, **BLOCK_END),
}
