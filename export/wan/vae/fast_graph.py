"""The graph of the tiny decoders taew2_1 and taew2_2, for one latent frame and its four frames.

Their convolutions are 2-D. Time enters through memory blocks, which also see their previous
frame's input. Before a video's first frame that is zero, and its first three frames are dropped.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from export.surgery.graph_builder import BF16, FP32, GraphBuilder
from export.wan.source.config import Config
from export.wan.vae.layers import VaeLayers, Video, picture_sizes
from export.wan.vae.pixels import COLOURS, affine, output_frames
from thor_trt.models.wan import FAST_DECODER

RELEASED_WIDTHS = (256, 128, 64, 64)
# By stage: the number of its first layer, and how many frames it makes of each.
STAGES = {3: 1, 9: 2, 15: 2}
MEMORY_BLOCKS = 3
LAST_LAYER = 22


def fast_decoder_graph(vae: Config, widths: Sequence[int], normalised: bool) -> GraphBuilder:
    """It takes normalised latents. `normalised` says whether the weights do too."""
    graph, latent, patch = GraphBuilder(FAST_DECODER), vae["z_dim"], vae["patch_size"]
    layers = VaeLayers(graph, first=False)
    z = graph.cast(graph.input("latents", BF16, (1, latent, 1, *picture_sizes(1))), FP32)
    if not normalised:
        statistics = (np.reshape(vae[x], (1, -1, 1, 1, 1)) for x in ("latents_std", "latents_mean"))
        z = affine(graph, z, *statistics)
    z = affine(graph, graph.add("Sigmoid", affine(graph, z, 2 / 3, 0)), 6, -3)  # 3 tanh(z / 3).
    x = Video(graph.cast(z, BF16), latent, 1, 1)
    x = _relu(layers, _conv(layers, x, "decoder.1", widths[0]))
    for (first, times), width in zip(STAGES.items(), widths[1:], strict=True):
        for index in range(first, first + MEMORY_BLOCKS):
            x = _memory_block(layers, x, f"decoder.{index}")
        # Upstream enlarges first, which gives the same for four times the work.
        x = layers.conv(x, f"decoder.{first + 4}.conv", times * x.channels, (1, 1), bias=False)
        x = layers.as_twice_the_frames(x) if times == 2 else x
        x = replace(x, name=layers.repeat(x, 1), zoom=2 * x.zoom)
        x = _conv(layers, x, f"decoder.{first + 5}", width, bias=False)
    x = _conv(layers, _relu(layers, x), f"decoder.{LAST_LAYER}", COLOURS * patch**2)
    x = x.named(graph.cast(affine(graph, graph.cast(x.name, FP32), 2, -1), BF16))
    output_frames(layers, x, patch, rows_first=True)
    return graph


def _memory_block(layers: VaeLayers, x: Video, block: str) -> Video:
    graph = layers.graph
    previous = graph.slice(layers.with_past(x, 1).name, 2, 0, x.frames)
    y = replace(x, name=graph.add("Concat", x.name, previous, axis=1), channels=2 * x.channels)
    for index in 0, 2:
        y = _relu(layers, _conv(layers, y, f"{block}.conv.{index}", x.channels))
    return _relu(layers, layers.plus(_conv(layers, y, f"{block}.conv.4", x.channels), x.name))


def _conv(layers: VaeLayers, x: Video, layer: str, channels: int, bias: bool = True) -> Video:
    return layers.conv(x, layer, channels, (3, 3), pads=(1, 1), bias=bias)


def _relu(layers: VaeLayers, x: Video) -> Video:
    return x.named(layers.graph.add("Relu", x.name))
