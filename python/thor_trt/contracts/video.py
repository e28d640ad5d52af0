"""The layers of Wan's VAE, and of the fast decoders."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Literal

from thor_trt.contracts.base import Contract, Limit, Limits, Ports, Shape, Shapes, ceil_div

CHANNEL_STEP = 8
WEIGHT_GROUP = 32  # Of channels, both in and out.

Activation = Literal["none", "relu", "norm", "norm_silu"]
Resample = Literal["none", "double_size", "half_size", "double_rate", "half_rate"]

_CHANNELS = Limit(4096, CHANNEL_STEP)
_LIMITS = {"C": _CHANNELS, "H": Limit(8192), "W": Limit(8192)}


@dataclass(frozen=True)
class VideoConv(Contract):
    """y = activation(conv(x) + bias + residual), causal in time and with channels last.

    Everything outside the picture, and before the video's first frame, counts as zero.

    A video can be convolved a few frames at a time. Its earlier frames then wait in a *ring*, a
    state in which the video's frame f has the slot f mod R. One op writes its result into the ring,
    and the next reads it there, so nothing is copied. A position says how many frames came before
    this call's. At 0 or less the video starts anew, whatever the ring holds.

    Attributes:
        channels: Of the result.
        time_taps: 1 to 3. The last is the current frame's.
        taps: 3 or 1, along each side.
        resample: `double_size` repeats each pixel 2x2 before the convolution. `half_size` has a
            stride of 2, and pads only after the picture. `double_rate` makes two frames of each,
            with two sets of weights. `half_rate` ends its taps on every second frame.
        frames: 0 takes all of x. Otherwise x is a ring, and this many of its frames are new.
        residual: `ring` finds its frames at `position`.
        activation: `norm` divides a pixel's channels by their Euclidean length, and multiplies them
            by `gain`. `norm_silu` then applies SiLU.
        keeps_sums: 1 also gives the values before the activation.
        has_cache: 1 writes the result into the ring `cache`, and gives that in the place of y.

    Inputs:
        x [F, H, W, C]: A ring needs slots for the new frames and for those that the taps reach.
        weight [K, G, P, 32]: As `thor_trt.video_weights.pack` lays it out. K counts the taps of all
            phases, G is C / 32 rounded up, and P is `channels` rounded up to a multiple of 32.
        bias [Q, channels]: Q counts the phases: 4 for `double_size`, 2 for `double_rate`, else 1.
        x_position [1]
        residual [T, U, V, channels]: T, U and V are the result's frames, height and width.
        gain [channels]
        cache [R, U, V, channels]: R is at least T.
        position [1]

    Outputs:
        y [T, U, V, channels]
        next_cache [R, U, V, channels]
        sums [T, U, V, channels]
    """

    channels: int = CHANNEL_STEP
    time_taps: int = 1
    taps: int = 3
    resample: Resample = "none"
    frames: int = 0
    residual: Literal["none", "plain", "ring"] = "none"
    activation: Activation = "none"
    keeps_sums: int = 0
    has_cache: int = 0

    @property
    def phases(self) -> int:
        """The results at each place of the input."""
        return {"double_size": 4, "double_rate": 2}.get(self.resample, 1)

    @property
    def kernel(self) -> Shape:
        """Of one phase. Repeated pixels leave only 2x2 different ones under a 3x3 kernel."""
        side = 2 if self.resample == "double_size" else self.taps
        return self.time_taps, side, side

    @property
    def past(self) -> int:
        """How many frames before the call's first its taps reach."""
        return self.time_taps - 1 - (self.resample == "half_rate")

    @property
    def channel_tiles(self) -> int:
        """Into how many tiles the tuned kernels divide a pixel's channels."""
        rows = self.weight_shape(1)[2]
        return ceil_div(rows, next((x for x in (192, 160) if rows <= x or rows % x == 0), 128))

    def weight_shape(self, inputs: int) -> Shape:
        taps, rows = self.phases * math.prod(self.kernel), ceil_div(self.channels, WEIGHT_GROUP)
        return taps, ceil_div(inputs, WEIGHT_GROUP), rows * WEIGHT_GROUP, WEIGHT_GROUP

    def sums_shape(self, x: Shape) -> Shape:
        def scaled(size: int, what: str) -> int:
            factors = {f"double_{what}": 2 * size, f"half_{what}": ceil_div(size, 2)}
            return factors.get(self.resample, size)

        frames = scaled(self.frames or x[0], "rate")
        return frames, scaled(x[1], "size"), scaled(x[2], "size"), self.channels

    def inputs(self) -> Ports:
        ports: Ports = {"x": "bfloat16", "weight": "bfloat16", "bias": "float32"}
        if self.frames:
            ports["x_position"] = "int32"
        return ports | _ending_inputs(self)

    def outputs(self) -> Ports:
        return _outputs(self)

    def output_shapes(self, shapes: Shapes) -> list[Shape]:
        return _output_shapes(self, shapes, self.sums_shape(shapes["x"]))

    def flops(self, shapes: Shapes, kept_blocks: int = 0) -> int:
        x = shapes["x"]
        return 2 * math.prod(self.sums_shape(x)) * math.prod(self.kernel) * x[-1]

    def limits(self) -> Limits:
        return {"channels": _CHANNELS, **_LIMITS}


@dataclass(frozen=True)
class VideoActivation(Contract):
    """y = activation(x + residual): the end of `VideoConv`, for an x that no convolution makes.

    It also has the resampled shortcuts of Wan2.2's VAE. Where the larger side has too few frames,
    it is the first that are missing.

    Attributes:
        residual: `repeated` repeats each channel to fill 2x2 pixels of `time_factor` frames.
            `averaged` makes channels of such a block (or of 1x1 pixels), and averages runs of them.
        time_factor: 1 or 2.
        activation: As in `VideoConv`, like `keeps_sums` and `has_cache`.

    Inputs:
        x [F, H, W, C]
        residual [T, U, V, D]: Shaped as x, unless it is a ring or is resampled.
        gain [C]
        cache [R, H, W, C]: R is at least F.
        position [1]

    Outputs:
        y [F, H, W, C]
        next_cache [R, H, W, C]
        sums [F, H, W, C]
    """

    residual: Literal["none", "plain", "ring", "repeated", "averaged"] = "none"
    time_factor: int = 1
    activation: Activation = "none"
    keeps_sums: int = 0
    has_cache: int = 0

    def sums_shape(self, x: Shape) -> Shape:
        return x

    def inputs(self) -> Ports:
        return {"x": "bfloat16", **_ending_inputs(self)}

    def outputs(self) -> Ports:
        return _outputs(self)

    def output_shapes(self, shapes: Shapes) -> list[Shape]:
        return _output_shapes(self, shapes, shapes["x"])

    def limits(self) -> Limits:
        return _LIMITS


VideoOp = VideoConv | VideoActivation


def _ending_inputs(op: VideoOp) -> Ports:
    ports: Ports = {}
    if op.residual != "none":
        ports["residual"] = "bfloat16"
    if op.activation.startswith("norm"):
        ports["gain"] = "float32"
    if op.has_cache:
        ports["cache"] = "bfloat16"
    if op.has_cache or op.residual == "ring":
        ports["position"] = "int32"
    return ports


def _outputs(op: VideoOp) -> Ports:
    names = ["next_cache" if op.has_cache else "y", "sums"]
    return dict.fromkeys(names[: 1 + bool(op.keeps_sums)], "bfloat16")


def _output_shapes(op: VideoOp, shapes: Shapes, sums: Shape) -> list[Shape]:
    return [shapes["cache"] if op.has_cache else sums, sums][: 1 + bool(op.keeps_sums)]
