"""The VAE's layers as plugins, on tensors [frames, height, width, channels].

Each step is first written as a node of its own. `fusion` then makes it the end of the node before.
Channels are padded with zeros to a multiple of 8, which changes no sum and no norm.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import torch
from onnx import TensorProto
from torch import Tensor
from torch.nn import functional

from export.surgery.graph_builder import BF16, FP32, GraphBuilder
from export.wan.vae.fusion import fuse_endings
from export.wan.vae.layers import Layers, Video, picture_sizes
from thor_trt import video_weights
from thor_trt.contracts import VideoActivation, VideoConv
from thor_trt.contracts.video import CHANNEL_STEP, Resample
from thor_trt.errors import Error

_COUNT = "cache.0"  # Of the latent frames so far. It is FP32 so that it is passed on like the rest.


def _padded(channels: int) -> int:
    return channels + -channels % CHANNEL_STEP


def _arrange_weight(op: VideoConv, weight: Tensor) -> Tensor:
    if weight.ndim == 4:  # Its input channels are the present frame's, then the previous one's.
        weight = torch.stack(weight.chunk(op.time_taps, 1)[::-1], 2)
    return video_weights.pack(op, weight)


def _arrange_bias(op: VideoConv, bias: Tensor) -> Tensor:
    rows = bias.view(1 + (op.resample == "double_rate"), -1)
    return functional.pad(rows, (0, op.channels - rows.shape[1])).expand(op.phases, -1)


def _arrange_gain(gain: Tensor) -> Tensor:
    """The ops divide by a pixel's length, not by its root mean square."""
    return functional.pad(gain.flatten() * math.sqrt(len(gain)), (0, -len(gain) % CHANNEL_STEP))


class PluginLayers(Layers):
    """With `even_start`, a video's first latent frame has as many frames as any other."""

    def __init__(self, graph: GraphBuilder, first: bool, even_start: bool = False) -> None:
        super().__init__(graph, first)
        self._even_start = even_start
        self._positions: dict[tuple[int, int], str] = {}
        self._ring_positions: dict[str, str] = {}
        count = self._number(0.0) if first else graph.input(_COUNT, FP32, (1,))
        graph.output(f"next_{_COUNT}", graph.add("Add", count, self._number(1.0)), (1,), FP32)
        self._count = graph.cast(count, TensorProto.INT32)

    def from_pixels(self, x: Video) -> Video:
        if not (missing := -x.channels % CHANNEL_STEP):
            return x
        zeros = self._zeros(self.graph.add("Shape", x.name, end=3), self.graph.integers(missing))
        return x.named(self.graph.add("Concat", x.name, zeros, axis=3))

    def pixels(self, x: Video) -> str:
        return self.graph.slice(x.name, 3, 0, x.channels) if x.channels % CHANNEL_STEP else x.name

    def conv(
        self,
        x: Video,
        layer: str,
        channels: int,
        kernel: tuple[int, ...],
        resample: Resample = "none",
        bias: bool = True,
    ) -> Video:
        graph, flat = self.graph, len(kernel) == 2
        time_taps, frames = 1 + x.past if flat else kernel[0], x.frames if x.past else 0
        op = VideoConv(_padded(channels), time_taps, kernel[-1], resample, frames)
        rows = channels * (1 + (resample == "double_rate"))
        stored = rows, x.channels * (time_taps if flat else 1), *kernel
        packed, biases = op.weight_shape(x.channels), (op.phases, op.channels)
        ports = {
            "x": x.name,
            "x_position": self._ring_positions.get(x.name, ""),
            "weight": graph.weight(
                f"{layer}.weight", stored, BF16, packed, functools.partial(_arrange_weight, op)
            ),
            "bias": graph.weight(
                f"{layer}.bias", (rows,), FP32, biases, functools.partial(_arrange_bias, op)
            )
            if bias
            else graph.constant(np.zeros(biases, np.float32)),
        }
        y = graph.plugin(op, ports)
        graph.nodes[-1].name = layer
        return replace(x.resampled(resample).named(y), channels=channels)

    def with_past(self, x: Video, frames: int, skips_first: bool = False) -> Video:
        """In a ring, which has a slot for each of those and for each new one."""
        graph, name = self.graph, f"cache.{1 + len(self._ring_positions)}"
        shape: list[int | str] = [frames + x.rate, *picture_sizes(x.zoom), _padded(x.channels)]
        position = self._position(x.rate, x.rate if self._even_start else int(not skips_first))
        ports = {"cache": graph.input(name, BF16, shape), "position": position}
        ring = self._activation(x, VideoActivation(has_cache=1), ports)
        graph.output(f"next_{name}", ring.name, shape)
        self._ring_positions[f"next_{name}"] = position
        return replace(x, name=f"next_{name}", past=frames)

    def norm(self, x: Video, layer: str, axes: int, silu: bool) -> Video:
        stored, padded = (x.channels, 1, 1, 1)[:axes], (_padded(x.channels),)
        gain = self.graph.weight(f"{layer}.gamma", stored, FP32, padded, _arrange_gain)
        op = VideoActivation(activation="norm_silu" if silu else "norm")
        return self._activation(x, op, {"gain": gain})

    def relu(self, x: Video) -> Video:
        return self._activation(x, VideoActivation(activation="relu"), {})

    def plus(self, x: Video, other: Video) -> Video:
        ports = {"residual": other.name, "position": self._ring_positions.get(other.name, "")}
        return self._activation(x, VideoActivation("ring" if other.past else "plain"), ports)

    def plus_repeated(self, x: Video, other: Video, in_time: bool) -> Video:
        return self._plus_resampled(x, other, VideoActivation("repeated", 1 + in_time))

    def plus_averaged(self, x: Video, other: Video, in_time: bool) -> Video:
        return self._plus_resampled(x, other, VideoActivation("averaged", 1 + in_time))

    def finish(self) -> GraphBuilder:
        fuse_endings(self.graph)
        return self.graph

    def _plus_resampled(self, x: Video, other: Video, op: VideoActivation) -> Video:
        if x.channels % CHANNEL_STEP or other.channels % CHANNEL_STEP:
            raise Error(
                f"this VAE has a shortcut from {other.channels} to {x.channels} channels, and the "
                f"plugins need multiples of {CHANNEL_STEP}. Export it with --no-plugins."
            )
        return self._activation(x, op, {"residual": other.name})

    def _activation(self, x: Video, op: VideoActivation, ports: Mapping[str, str]) -> Video:
        return x.named(self.graph.plugin(op, {"x": x.name, **ports}))

    def _position(self, rate: int, first_frames: int) -> str:
        """The frames so far, in a ring that gets `first_frames` of the first latent frame."""
        if self.first or rate == first_frames == 1:
            return self._count
        if (rate, first_frames) not in self._positions:
            scaled = self.graph.add("Mul", self._count, self._number(rate))
            position = self.graph.add("Add", scaled, self._number(first_frames - rate))
            self._positions[rate, first_frames] = position
        return self._positions[rate, first_frames]

    def _number(self, value: float) -> str:
        dtype = np.int32 if isinstance(value, int) else np.float32
        return self.graph.constant(np.array([value], dtype))
