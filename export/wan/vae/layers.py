"""What Wan's VAE is made of, for one step through a video.

`StandardLayers` writes each layer as standard ONNX nodes, and `PluginLayers` as our plugins.
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass, replace

import numpy as np

from export.surgery.graph_builder import BF16, FP32, GraphBuilder
from thor_trt.contracts.video import Resample

CHANNELS_FIRST, CHANNELS_LAST = (0, 4, 1, 2, 3), (0, 2, 3, 4, 1)


@dataclass(frozen=True)
class Video:
    """Some frames, `zoom` times as high and wide as a latent. The layers choose their layout."""

    name: str
    channels: int
    frames: int
    zoom: int
    rate: int = 1  # The frames for each latent frame but a video's first.
    past: int = 0  # How many earlier frames come with them.

    def named(self, name: str) -> Video:
        return replace(self, name=name, past=0)

    def resampled(self, how: Resample) -> Video:
        match how:
            case "double_size":
                return replace(self, zoom=2 * self.zoom)
            case "half_size":
                return replace(self, zoom=self.zoom // 2)
            case "double_rate":
                return replace(self, frames=2 * self.frames, rate=2 * self.rate)
            case "half_rate":
                return replace(self, frames=self.frames // 2, rate=self.rate // 2)
        return self


def picture_sizes(zoom: int) -> tuple[str, ...]:
    """The names of a dynamic height and width say how they follow from the latent's."""
    return tuple(side if zoom == 1 else f"{zoom}*{side}" for side in ("height", "width"))


class Layers(ABC):
    """A video's `first` frame has zeros for a past, and is never resampled in time."""

    def __init__(self, graph: GraphBuilder, first: bool) -> None:
        self.graph, self.first = graph, first

    @abstractmethod
    def from_pixels(self, x: Video) -> Video:
        """`x` is [frames, height, width, channels]."""

    @abstractmethod
    def pixels(self, x: Video) -> str:
        """As [frames, height, width, channels]."""

    @abstractmethod
    def conv(
        self,
        x: Video,
        layer: str,
        channels: int,
        kernel: tuple[int, ...],
        resample: Resample = "none",
        bias: bool = True,
    ) -> Video:
        """`kernel` is as stored. Without a time axis, `x` and its past are joined as channels."""

    @abstractmethod
    def with_past(self, x: Video, frames: int, skips_first: bool = False) -> Video:
        """With that many earlier frames. If it `skips_first`, the video's first is never one."""

    @abstractmethod
    def norm(self, x: Video, layer: str, axes: int, silu: bool) -> Video:
        """The RMS norm, whose gain is stored with this many `axes`."""

    @abstractmethod
    def relu(self, x: Video) -> Video: ...

    @abstractmethod
    def plus(self, x: Video, other: Video) -> Video: ...

    @abstractmethod
    def plus_repeated(self, x: Video, other: Video, in_time: bool) -> Video:
        """Wan2.2's: channels are repeated until they fill 2x2 pixels of 1 or 2 frames."""

    @abstractmethod
    def plus_averaged(self, x: Video, other: Video, in_time: bool) -> Video:
        """Wan2.2's: a block's pixels become channels, and runs of channels are averaged."""

    @abstractmethod
    def finish(self) -> GraphBuilder:
        """The graph, once its last node is written."""

    def from_latents(self, name: str, channels: int) -> Video:
        """From [1, channels, 1, height, width]."""
        pixels = self.graph.transpose(name, *CHANNELS_LAST)
        return self.from_pixels(Video(self._without_batch(pixels), channels, 1, 1))

    def pointwise(self, x: Video, layer: str, channels: int) -> Video:
        return self.conv(x, layer, channels, (1, 1, 1))

    def causal(self, x: Video, layer: str, channels: int) -> Video:
        return self.conv(self.with_past(x, 2), layer, channels, (3, 3, 3))

    def activated(self, x: Video, norm: str) -> Video:
        return self.norm(x, norm, axes=4, silu=True)

    def residual(self, x: Video, block: str, channels: int) -> Video:
        y = self.causal(self.activated(x, f"{block}.norm1"), f"{block}.conv1", channels)
        y = self.causal(self.activated(y, f"{block}.norm2"), f"{block}.conv2", channels)
        if x.channels != channels:
            x = self.pointwise(x, f"{block}.conv_shortcut", channels)
        return self.plus(y, x)

    def middle(self, x: Video, block: str) -> Video:
        x = self.residual(x, f"{block}.resnets.0", x.channels)
        x = self._attention(x, f"{block}.attentions.0")
        return self.residual(x, f"{block}.resnets.1", x.channels)

    def upsample(self, x: Video, layer: str, channels: int, in_time: bool) -> Video:
        if in_time:
            longer = self.with_past(x, 2, skips_first=True)
            x = self._in_time(x, longer, layer, "double_rate")
        return self.conv(x, f"{layer}.resample.1", channels, (3, 3), "double_size")

    def downsample(self, x: Video, layer: str, in_time: bool) -> Video:
        x = self.conv(x, f"{layer}.resample.1", x.channels, (3, 3), "half_size")
        return self._in_time(x, self.with_past(x, 1), layer, "half_rate") if in_time else x

    def _in_time(self, x: Video, longer: Video, layer: str, how: Resample) -> Video:
        if self.first:
            return replace(x, rate=x.resampled(how).rate)
        return self.conv(longer, f"{layer}.time_conv", x.channels, (3, 1, 1), how)

    def _attention(self, x: Video, block: str) -> Video:
        """One head, over the pixels of a frame."""
        graph, width = self.graph, x.channels
        normed = self.norm(x, f"{block}.norm", axes=3, silu=False)
        pixels = self.pixels(self.conv(normed, f"{block}.to_qkv", 3 * width, (1, 1)))
        qkv = graph.reshape(pixels, x.frames, -1, 3 * width)
        q, k, v = (graph.slice(qkv, 2, i * width, (i + 1) * width) for i in range(3))
        scale = graph.constant(np.array(1 / math.sqrt(width), np.float32))
        q = graph.add("Mul", graph.cast(q, FP32), scale)
        scores = graph.add("MatMul", q, graph.transpose(graph.cast(k, FP32), 0, 2, 1))
        mixed = graph.add("MatMul", graph.cast(graph.add("Softmax", scores), BF16), v)
        mixed = graph.reshape(mixed, graph.add("Shape", pixels, end=3), width)
        y = self.conv(self.from_pixels(x.named(mixed)), f"{block}.proj", width, (1, 1))
        return self.plus(y, x)

    def _without_batch(self, x: str) -> str:
        return self.graph.add("Squeeze", x, self.graph.integers(0))

    def _zeros(self, *sizes: str) -> str:
        """To pad with. TensorRT's Pad is not known to fill in BF16."""
        zero = self.graph.cast(self.graph.constant(np.zeros(1, np.float32)), BF16)
        return self.graph.add("Expand", zero, self.graph.add("Concat", *sizes, axis=0))
