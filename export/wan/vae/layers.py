"""The layers of Wan's VAE as graph nodes, for one step through a video."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import numpy as np

from export.surgery.graph_builder import BF16, FP32, GraphBuilder

CHANNELS_FIRST, CHANNELS_LAST = (0, 4, 1, 2, 3), (0, 2, 3, 4, 1)

_TIME = 2  # The axis.
_EPSILON = 1e-24  # Upstream only keeps a norm from reaching zero.


@dataclass(frozen=True)
class Video:
    """A tensor [1, channels, frames, height, width], `zoom` times as high and wide as a latent."""

    name: str
    channels: int
    frames: int
    zoom: int

    def named(self, name: str) -> Video:
        return replace(self, name=name)


def picture_sizes(zoom: int) -> tuple[str, ...]:
    """The names of a dynamic height and width say how they follow from the latent's."""
    return tuple(side if zoom == 1 else f"{zoom}*{side}" for side in ("height", "width"))


def _cache_shape(x: Video, frames: int) -> list[int | str]:
    """Channels last, the layout in which GPUs convolve."""
    return [1, frames, *picture_sizes(x.zoom), x.channels]


class VaeLayers:
    """A video's `first` frame has zeros for a past, and is never resampled in time."""

    def __init__(self, graph: GraphBuilder, first: bool) -> None:
        self.graph, self.first = graph, first
        self._caches = 0

    def pointwise(self, x: Video, layer: str, channels: int) -> Video:
        return self.conv(x, layer, channels, (1, 1, 1))

    def causal(self, x: Video, layer: str, channels: int) -> Video:
        return self.conv(self.with_past(x, 2), layer, channels, (3, 3, 3), pads=(1, 1))

    def activated(self, x: Video, norm: str) -> Video:
        y = self._norm(x, norm, (x.channels, 1, 1, 1))
        return x.named(self.graph.add("Mul", y, self.graph.add("Sigmoid", y)))

    def residual(self, x: Video, block: str, channels: int) -> Video:
        y = self.causal(self.activated(x, f"{block}.norm1"), f"{block}.conv1", channels)
        y = self.causal(self.activated(y, f"{block}.norm2"), f"{block}.conv2", channels)
        if x.channels != channels:
            x = self.pointwise(x, f"{block}.conv_shortcut", channels)
        return self.plus(y, x.name)

    def middle(self, x: Video, block: str) -> Video:
        x = self.residual(x, f"{block}.resnets.0", x.channels)
        x = self._attention(x, f"{block}.attentions.0")
        return self.residual(x, f"{block}.resnets.1", x.channels)

    def upsample(self, x: Video, layer: str, channels: int, in_time: bool) -> Video:
        if in_time and self.first:  # Nor do later frames see this one.
            self._keep(x.named(self._pad_time(x, 2)), 0, 2)
        elif in_time:
            pairs = self.conv(self.with_past(x, 2), f"{layer}.time_conv", 2 * x.channels, (3, 1, 1))
            x = self.as_twice_the_frames(pairs)
        larger = replace(x, name=self.repeat(x, 1), zoom=2 * x.zoom)
        return self.conv(larger, f"{layer}.resample.1", channels, (3, 3), pads=(1, 1))

    def as_twice_the_frames(self, x: Video) -> Video:
        """Each half of a frame's channels becomes a frame."""
        graph, channels = self.graph, x.channels // 2
        split = graph.reshape(graph.transpose(x.name, *CHANNELS_LAST), 0, 0, 0, 0, 2, -1)
        frames = graph.transpose(split, 0, 1, 4, 2, 3, 5)
        frames = graph.reshape(frames, 1, 2 * x.frames, self.picture_of(x), channels)
        return Video(graph.transpose(frames, *CHANNELS_FIRST), channels, 2 * x.frames, x.zoom)

    def downsample(self, x: Video, layer: str, in_time: bool) -> Video:
        x = self.conv(x, f"{layer}.resample.1", x.channels, (3, 3), (1, 2, 2), pads=(0, 1))
        if in_time and self.first:
            self._keep(x, 0, 1)
        elif in_time:
            x = self.with_past(x, 1)
            x = self.conv(x, f"{layer}.time_conv", x.channels, (3, 1, 1), (2, 1, 1))
        return x

    def upsampled_shortcut(self, x: Video, like: Video, in_time: bool) -> str:
        """Wan2.2's: channels are repeated until they fill 2x2 pixels of 1 or 2 frames."""
        graph, times, kept = self.graph, 1 + in_time, like.frames // x.frames
        if x.channels == like.channels:
            return self.repeat(x, kept)
        copies = like.channels * times * 4 // x.channels
        y = graph.add("Unsqueeze", graph.transpose(x.name, *CHANNELS_LAST), graph.integers(5))
        y = graph.add("Expand", y, graph.integers(1, 1, 1, 1, 1, copies))
        y = graph.reshape(y, x.frames, self.picture_of(x), like.channels, times, 2, 2)
        y = graph.transpose(graph.slice(y, 4, times - kept, times), 0, 4, 1, 5, 2, 6, 3)
        y = graph.reshape(y, 1, like.frames, self.picture_of(like), like.channels)
        return graph.transpose(y, *CHANNELS_FIRST)

    def downsampled_shortcut(self, x: Video, like: Video, in_time: bool) -> str:
        """Wan2.2's: a block's pixels become channels, and runs of channels are averaged."""
        graph, times, step = self.graph, 1 + in_time, x.zoom // like.zoom
        if (x.channels, times, step) == (like.channels, 1, 1):
            return x.name
        y = self._pad_time(x, 1) if x.frames % times else x.name
        rows, columns = (graph.add("Shape", like.name, start=i, end=i + 1) for i in (3, 4))
        y = graph.transpose(y, *CHANNELS_LAST)
        y = graph.reshape(y, like.frames, times, rows, step, columns, step, x.channels)
        y = graph.transpose(y, 0, 2, 4, 6, 1, 3, 5)
        y = graph.reshape(y, 1, like.frames, rows, columns, like.channels, -1)
        y = graph.add("ReduceMean", graph.cast(y, FP32), graph.integers(5), keepdims=0)
        return graph.transpose(graph.cast(y, BF16), *CHANNELS_FIRST)

    def repeat(self, x: Video, times: int) -> str:
        """Each pixel as 2x2, and each frame `times` over. TensorRT has no BF16 Resize."""
        graph, picture = self.graph, self.picture_of(x)
        y = graph.reshape(graph.transpose(x.name, *CHANNELS_LAST), x.frames, picture, x.channels)
        y = graph.add("Unsqueeze", y, graph.integers(1, 3, 5))
        y = graph.add("Expand", y, graph.integers(1, times, 1, 2, 1, 2, 1))
        larger = graph.add("Mul", picture, graph.integers(2))
        y = graph.reshape(y, 1, times * x.frames, larger, x.channels)
        return graph.transpose(y, *CHANNELS_FIRST)

    def plus(self, x: Video, other: str) -> Video:
        return x.named(self.graph.add("Add", x.name, other))

    def picture_of(self, x: Video) -> str:
        """Its height and width."""
        return self.graph.add("Shape", x.name, start=3, end=5)

    def _attention(self, x: Video, block: str) -> Video:
        """One head, over the pixels of a frame."""
        graph, width = self.graph, x.channels
        normed = x.named(self._norm(x, f"{block}.norm", (width, 1, 1)))
        qkv = self.conv(normed, f"{block}.to_qkv", 3 * width, (1, 1)).name
        qkv = graph.reshape(graph.transpose(qkv, *CHANNELS_LAST), x.frames, -1, 3 * width)
        q, k, v = (graph.slice(qkv, 2, i * width, (i + 1) * width) for i in range(3))
        scale = graph.constant(np.array(1 / math.sqrt(width), np.float32))
        q = graph.add("Mul", graph.cast(q, FP32), scale)
        scores = graph.add("MatMul", q, graph.transpose(graph.cast(k, FP32), 0, 2, 1))
        mixed = graph.add("MatMul", graph.cast(graph.add("Softmax", scores), BF16), v)
        mixed = graph.reshape(mixed, 1, x.frames, self.picture_of(x), width)
        y = x.named(graph.transpose(mixed, *CHANNELS_FIRST))
        return self.plus(self.conv(y, f"{block}.proj", width, (1, 1)), x.name)

    def _norm(self, x: Video, norm: str, stored: tuple[int, ...]) -> str:
        gain = self.graph.weight(f"{norm}.gamma", stored, view=(x.channels, 1, 1, 1))
        return self.graph.rms_norm(x.name, gain, 1, _EPSILON)

    def conv(
        self,
        x: Video,
        layer: str,
        channels: int,
        kernel: tuple[int, ...],
        strides: tuple[int, int, int] = (1, 1, 1),
        pads: tuple[int, int] = (0, 0),
        bias: bool = True,
    ) -> Video:
        """A 2-D `kernel` is applied to each frame. `pads` go before and after rows and columns."""
        graph, solid, (before, after) = self.graph, (1, *kernel)[-3:], pads
        stored, view = (channels, x.channels, *kernel), (channels, x.channels, *solid)
        y = graph.add(
            "Conv",
            x.name,
            graph.weight(f"{layer}.weight", stored, view=view),
            *([graph.weight(f"{layer}.bias", (channels,))] if bias else []),
            strides=strides,
            pads=(0, before, before, 0, after, after),
        )
        return Video(y, channels, (x.frames - solid[0]) // strides[0] + 1, x.zoom // strides[1])

    def with_past(self, x: Video, frames: int) -> Video:
        """Puts that many earlier frames in front, and keeps as many for the next step."""
        graph = self.graph
        if self.first:
            joined = self._pad_time(x, frames)
        else:
            past = graph.input(f"cache.{self._caches}", BF16, _cache_shape(x, frames))
            joined = graph.add("Concat", graph.transpose(past, *CHANNELS_FIRST), x.name, axis=_TIME)
        longer = replace(x, name=joined, frames=frames + x.frames)
        self._keep(longer, x.frames, frames)
        return longer

    def _keep(self, x: Video, start: int, frames: int) -> None:
        graph = self.graph
        kept = graph.transpose(graph.slice(x.name, _TIME, start, start + frames), *CHANNELS_LAST)
        graph.output(f"next_cache.{self._caches}", kept, _cache_shape(x, frames))
        self._caches += 1

    def _pad_time(self, x: Video, frames: int) -> str:
        """Frames of zeros in front. TensorRT's Pad is not known to fill in BF16."""
        graph = self.graph
        zero = graph.cast(graph.constant(np.zeros((1,) * 5, np.float32)), BF16)
        sizes = graph.add(
            "Concat", graph.integers(1, x.channels, frames), self.picture_of(x), axis=0
        )
        return graph.add("Concat", graph.add("Expand", zero, sizes), x.name, axis=_TIME)
