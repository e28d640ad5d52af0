"""The VAE's layers as standard ONNX nodes, on tensors [1, channels, frames, height, width]."""

from __future__ import annotations

from dataclasses import replace

from export.surgery.graph_builder import BF16, FP32, GraphBuilder
from export.wan.vae.layers import CHANNELS_FIRST, CHANNELS_LAST, Layers, Video, picture_sizes
from thor_trt.contracts.video import Resample

_TIME = 2  # The axis.
_EPSILON = 1e-24  # Upstream only keeps a norm from reaching zero.


def _cache_shape(x: Video, frames: int) -> list[int | str]:
    """Channels last, the layout in which GPUs convolve."""
    return [1, frames, *picture_sizes(x.zoom), x.channels]


class StandardLayers(Layers):
    def __init__(self, graph: GraphBuilder, first: bool) -> None:
        super().__init__(graph, first)
        self._caches = 0

    def from_pixels(self, x: Video) -> Video:
        batch = self.graph.add("Unsqueeze", x.name, self.graph.integers(0))
        return x.named(self.graph.transpose(batch, *CHANNELS_FIRST))

    def pixels(self, x: Video) -> str:
        return self._without_batch(self.graph.transpose(x.name, *CHANNELS_LAST))

    def conv(
        self,
        x: Video,
        layer: str,
        channels: int,
        kernel: tuple[int, ...],
        resample: Resample = "none",
        bias: bool = True,
    ) -> Video:
        graph, solid, source, inputs = self.graph, (1, *kernel)[-3:], x.name, x.channels
        if x.past and len(kernel) == 2:
            previous = graph.slice(x.name, _TIME, 0, x.frames)
            source, inputs = graph.add("Concat", self._present(x), previous, axis=1), 2 * inputs
        if resample == "double_size":
            source = self._repeat(x, 1)
        rows, halves = channels * (1 + (resample == "double_rate")), resample == "half_size"
        before, after = (0, 1) if halves else (kernel[-1] // 2,) * 2
        y = graph.add(
            "Conv",
            source,
            graph.weight(f"{layer}.weight", (rows, inputs, *kernel), view=(rows, inputs, *solid)),
            *([graph.weight(f"{layer}.bias", (rows,))] if bias else []),
            strides=(1 + (resample == "half_rate"), 1 + halves, 1 + halves),
            pads=(0, before, before, 0, after, after),
        )
        result = replace(x.resampled(resample).named(y), channels=channels)
        return self._split_frames(result) if resample == "double_rate" else result

    def with_past(self, x: Video, frames: int, skips_first: bool = False) -> Video:
        """Puts them in front, and keeps as many for the next step."""
        graph = self.graph
        if self.first:
            joined = self._pad_time(x, frames)
        else:
            past = graph.input(f"cache.{self._caches}", BF16, _cache_shape(x, frames))
            joined = graph.add("Concat", graph.transpose(past, *CHANNELS_FIRST), x.name, axis=_TIME)
        start = 0 if self.first and skips_first else x.frames
        kept = graph.transpose(graph.slice(joined, _TIME, start, start + frames), *CHANNELS_LAST)
        graph.output(f"next_cache.{self._caches}", kept, _cache_shape(x, frames))
        self._caches += 1
        return replace(x, name=joined, past=frames)

    def norm(self, x: Video, layer: str, axes: int, silu: bool) -> Video:
        graph, view = self.graph, (x.channels, 1, 1, 1)
        gain = graph.weight(f"{layer}.gamma", view[:axes], view=view)
        y = graph.rms_norm(x.name, gain, 1, _EPSILON)
        return x.named(graph.add("Mul", y, graph.add("Sigmoid", y)) if silu else y)

    def relu(self, x: Video) -> Video:
        return x.named(self.graph.add("Relu", x.name))

    def plus(self, x: Video, other: Video) -> Video:
        return x.named(self.graph.add("Add", x.name, self._present(other)))

    def plus_repeated(self, x: Video, other: Video, in_time: bool) -> Video:
        graph, times, kept = self.graph, 1 + in_time, x.frames // other.frames
        if other.channels == x.channels:
            return self.plus(x, x.named(self._repeat(other, kept)))
        copies = x.channels * times * 4 // other.channels
        y = graph.add("Unsqueeze", graph.transpose(other.name, *CHANNELS_LAST), graph.integers(5))
        y = graph.add("Expand", y, graph.integers(1, 1, 1, 1, 1, copies))
        y = graph.reshape(y, other.frames, self._picture_of(other), x.channels, times, 2, 2)
        y = graph.transpose(graph.slice(y, 4, times - kept, times), 0, 4, 1, 5, 2, 6, 3)
        y = graph.reshape(y, 1, x.frames, self._picture_of(x), x.channels)
        return self.plus(x, x.named(graph.transpose(y, *CHANNELS_FIRST)))

    def plus_averaged(self, x: Video, other: Video, in_time: bool) -> Video:
        graph, times, step = self.graph, 1 + in_time, other.zoom // x.zoom
        y = self._pad_time(other, 1) if other.frames % times else other.name
        rows, columns = (graph.add("Shape", x.name, start=i, end=i + 1) for i in (3, 4))
        y = graph.transpose(y, *CHANNELS_LAST)
        y = graph.reshape(y, x.frames, times, rows, step, columns, step, other.channels)
        y = graph.transpose(y, 0, 2, 4, 6, 1, 3, 5)
        y = graph.reshape(y, 1, x.frames, rows, columns, x.channels, -1)
        y = graph.add("ReduceMean", graph.cast(y, FP32), graph.integers(5), keepdims=0)
        return self.plus(x, x.named(graph.transpose(graph.cast(y, BF16), *CHANNELS_FIRST)))

    def finish(self) -> GraphBuilder:
        return self.graph

    def _present(self, x: Video) -> str:
        """Without its past."""
        return self.graph.slice(x.name, _TIME, x.past, x.past + x.frames) if x.past else x.name

    def _split_frames(self, x: Video) -> Video:
        """`x` still has each pair of frames as the halves of one frame's channels."""
        graph = self.graph
        split = graph.reshape(graph.transpose(x.name, *CHANNELS_LAST), 0, 0, 0, 0, 2, -1)
        frames = graph.transpose(split, 0, 1, 4, 2, 3, 5)
        frames = graph.reshape(frames, 1, x.frames, self._picture_of(x), x.channels)
        return x.named(graph.transpose(frames, *CHANNELS_FIRST))

    def _repeat(self, x: Video, times: int) -> str:
        """Each pixel as 2x2, and each frame `times` over. TensorRT has no BF16 Resize."""
        graph, picture = self.graph, self._picture_of(x)
        y = graph.add("Unsqueeze", self.pixels(x), graph.integers(1, 3, 5))
        y = graph.add("Expand", y, graph.integers(1, times, 1, 2, 1, 2, 1))
        larger = graph.add("Mul", picture, graph.integers(2))
        y = graph.reshape(y, 1, times * x.frames, larger, x.channels)
        return graph.transpose(y, *CHANNELS_FIRST)

    def _picture_of(self, x: Video) -> str:
        """Its height and width."""
        return self.graph.add("Shape", x.name, start=3, end=5)

    def _pad_time(self, x: Video, frames: int) -> str:
        """Frames of zeros in front."""
        zeros = self._zeros(self.graph.integers(1, x.channels, frames), self._picture_of(x))
        return self.graph.add("Concat", zeros, x.name, axis=_TIME)
