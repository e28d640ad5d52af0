"""The graphs of Wan2.1's and Wan2.2's VAE. `thor_trt.video.vae` says how they chain."""

from __future__ import annotations

from export.surgery.graph_builder import BF16, GraphBuilder
from export.wan.source.config import Config
from export.wan.vae.layers import CHANNELS_FIRST, Layers, Video, picture_sizes
from export.wan.vae.pixels import COLOURS, output_frames
from export.wan.vae.plugin_layers import PluginLayers
from export.wan.vae.standard_layers import StandardLayers
from thor_trt.models.wan import VAE_DECODER, VAE_ENCODER


def vae_graphs(config: Config, plugins: bool, with_encoder: bool = True) -> dict[str, GraphBuilder]:
    """By part."""
    graphs, kind = {}, PluginLayers if plugins else StandardLayers
    for parts, build in {VAE_DECODER: _decoder, VAE_ENCODER: _encoder}.items():
        for part in parts if with_encoder or parts == VAE_DECODER else ():
            layers = kind(GraphBuilder(part), first=part == parts[0])
            build(layers, config)
            graphs[part] = layers.finish()
    return graphs


def _decoder(layers: Layers, config: Config) -> None:
    graph, latent, patch = layers.graph, config["z_dim"], config["patch_size"]
    widths = [config["decoder_base_dim"] * factor for factor in reversed(config["dim_mult"])]
    in_time = config["temperal_downsample"][::-1]
    x = layers.from_latents(graph.input("latents", BF16, (1, latent, 1, *picture_sizes(1))), latent)
    x = layers.causal(layers.pointwise(x, "post_quant_conv", latent), "decoder.conv_in", widths[0])
    x = layers.middle(x, "decoder.mid_block")
    for level, width in enumerate(widths):
        block, entry = f"decoder.up_blocks.{level}", x
        for index in range(config["num_res_blocks"] + 1):
            x = layers.residual(x, f"{block}.resnets.{index}", width)
        if level < len(in_time) and config["is_residual"]:
            x = layers.upsample(x, f"{block}.upsampler", width, in_time[level])
            x = layers.plus_repeated(x, entry, in_time[level])
        elif level < len(in_time):
            x = layers.upsample(x, f"{block}.upsamplers.0", width // 2, in_time[level])
    x = layers.activated(x, "decoder.norm_out")
    x = layers.causal(x, "decoder.conv_out", COLOURS * patch**2)
    output_frames(graph, x.named(layers.pixels(x)), patch, rows_first=False)


def _encoder(layers: Layers, config: Config) -> None:
    graph, latent, patch = layers.graph, config["z_dim"], config["patch_size"]
    rate = config["scale_factor_temporal"]
    frames = 1 if layers.first else rate
    zoom, in_time = config["scale_factor_spatial"], config["temperal_downsample"]
    pixels = graph.input("frames", BF16, (frames, *picture_sizes(zoom), COLOURS))
    rows, columns = (
        graph.add(
            "Div", graph.add("Shape", pixels, start=axis, end=axis + 1), graph.integers(patch)
        )
        for axis in (1, 2)
    )
    pixels = graph.reshape(pixels, frames, rows, patch, columns, patch, COLOURS)
    pixels, channels = graph.transpose(pixels, 0, 1, 3, 5, 4, 2), COLOURS * patch**2
    pixels = graph.reshape(pixels, frames, rows, columns, channels)
    x = layers.from_pixels(Video(pixels, channels, frames, zoom // patch, rate))

    x = layers.causal(x, "encoder.conv_in", config["base_dim"])
    blocks = config["num_res_blocks"]
    for level, factor in enumerate(config["dim_mult"]):
        if config["is_residual"]:
            block = f"encoder.down_blocks.{level}"
            names = [f"{block}.resnets.{i}" for i in range(blocks)] + [f"{block}.downsampler"]
        else:  # Wan2.1 numbers all its layers in one run.
            names = [f"encoder.down_blocks.{level * (blocks + 1) + i}" for i in range(blocks + 1)]
        entry, shrinks = x, level < len(in_time)
        for name in names[:-1]:
            x = layers.residual(x, name, config["base_dim"] * factor)
        if shrinks:
            x = layers.downsample(x, names[-1], in_time[level])
        if config["is_residual"] and (shrinks or x.channels != entry.channels):
            x = layers.plus_averaged(x, entry, shrinks and in_time[level])
        elif config["is_residual"]:
            x = layers.plus(x, entry)
    x = layers.activated(layers.middle(x, "encoder.mid_block"), "encoder.norm_out")
    x = layers.pointwise(layers.causal(x, "encoder.conv_out", 2 * latent), "quant_conv", 2 * latent)
    mean = graph.slice(layers.pixels(x), 3, 0, latent)  # Wan does not use the rest, the variance.
    mean = graph.transpose(graph.add("Unsqueeze", mean, graph.integers(0)), *CHANNELS_FIRST)
    graph.output("latents", mean, (1, latent, 1, *picture_sizes(1)))
