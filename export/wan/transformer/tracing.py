"""Trace diffusers' Wan transformer without weights.

Tracing costs seconds per block and all blocks are alike, so one block is traced and then repeated.
"""

from __future__ import annotations

import functools
import json
from collections.abc import Mapping
from typing import Any

import onnx
import onnx_graphsurgeon as gs
import torch
from diffusers import WanTransformer3DModel
from diffusers.models.transformers.transformer_wan import WanRotaryPosEmbed
from torch import Tensor, nn

from export.surgery.repeat import repeat_block
from export.surgery.tracing import named, trace_without_weights
from export.surgery.weights import import_graph
from thor_trt.models.wan_names import GATE

FRAMES, TEXT_TOKENS = "frames", "text_tokens"  # Names of dynamic sizes.
VIDEO_AXES = (FRAMES, "height", "width")
CONTEXT = "context"  # The name of the embedded text.

# All different and above 1, so that the tracer ties no size to another or to a constant.
_EXAMPLE_GRID = (3, 5, 7)
_EXAMPLE_TEXT_TOKENS = 11


def block_boundary(index: int) -> str:
    """The name of the tensor that enters block `index` and leaves the one before."""
    return f"stream.{index}"


def trace(config: Mapping[str, Any], per_frame_timestep: bool) -> gs.Graph:
    """The plain opset 23 graph. Its weights have their checkpoint keys as names, and no data."""
    one_block = json.dumps({**config, "num_layers": 1}, sort_keys=True)
    graph = import_graph(onnx.load_from_string(_trace_one_block(one_block, per_frame_timestep)))
    repeat_block(graph, config["num_layers"], block_boundary, "blocks")
    graph.outputs[0].shape[2:] = VIDEO_AXES  # True of the sizes that the patch divides.
    return graph


@functools.cache  # The two experts share a configuration.
def _trace_one_block(config_json: str, per_frame_timestep: bool) -> bytes:
    model = build_on_meta(json.loads(config_json))
    if per_frame_timestep:
        _treat_frames_as_batch(model)
    model.rope.register_forward_pre_hook(_assume_grid_fits_tables)
    block = model.blocks[0]
    block.register_forward_pre_hook(lambda _, args: (named(args[0], block_boundary(0)), *args[1:]))
    block.register_forward_hook(lambda _, args, output: named(output, block_boundary(1)))
    text_embedder = model.condition_embedder.text_embedder
    text_embedder.register_forward_hook(lambda _, args, output: named(output, CONTEXT))

    config = model.config
    size = [cells * patch for cells, patch in zip(_EXAMPLE_GRID, config.patch_size, strict=True)]
    with torch.device("meta"):
        inputs = {
            "hidden_states": torch.empty(1, config.in_channels, *size).bfloat16(),
            "timestep": torch.empty((1, size[0]) if per_frame_timestep else (1,)),
            "encoder_hidden_states": torch.empty(
                1, _EXAMPLE_TEXT_TOKENS, config.text_dim
            ).bfloat16(),
        }
    axes = {
        "hidden_states": dict(enumerate(VIDEO_AXES, 2)),
        "timestep": {1: FRAMES} if per_frame_timestep else {},
        "encoder_hidden_states": {1: TEXT_TOKENS},
    }
    buffers = dict(rope_module(model).named_buffers(prefix="rope"))
    return trace_without_weights(model, inputs, axes, ["sample"], buffers).SerializeToString()


def build_on_meta(config: Mapping[str, Any]) -> WanTransformer3DModel:
    """With the types that `from_pretrained` gives in BF16."""
    with torch.device("meta"):
        model = WanTransformer3DModel.from_config(dict(config))
    for key, parameter in model.named_parameters():
        if not set(key.split(".")) & set(model._keep_in_fp32_modules):
            parameter.data = parameter.data.bfloat16()
    return model.eval().requires_grad_(False)


def add_gates(model: WanTransformer3DModel) -> None:
    """Gives each block the layer that VSA checkpoints hold, on the meta device."""
    for block in model.blocks:
        width, dtype = block.attn1.inner_dim, block.attn1.to_q.weight.dtype
        setattr(block, GATE, nn.Linear(width, width, device="meta", dtype=dtype))


def rope_module(model: WanTransformer3DModel) -> WanRotaryPosEmbed:
    """With real tables, which no checkpoint holds."""
    config = model.config
    return WanRotaryPosEmbed(config.attention_head_dim, config.patch_size, config.rope_max_seq_len)


def _assume_grid_fits_tables(rope: WanRotaryPosEmbed, args: tuple[Tensor]) -> None:
    """torch 2.11 cannot otherwise tell the length of a slice of the RoPE tables."""
    for size, patch in zip(args[0].shape[2:], rope.patch_size, strict=True):
        torch._check(size // patch <= rope.max_seq_len)


def _treat_frames_as_batch(model: WanTransformer3DModel) -> None:
    """Take one timestep per frame, where diffusers would take one per token.

    diffusers' code for one timestep per batch entry then modulates each frame by broadcasting.
    Only attention needs to see the frames joined.
    """
    frames = 0

    def one_timestep_per_entry(
        _: nn.Module, args: tuple[()], kwargs: dict[str, Tensor]
    ) -> tuple[tuple[()], dict[str, Tensor]]:
        nonlocal frames
        frames = kwargs["hidden_states"].shape[2]
        return args, {**kwargs, "timestep": kwargs["timestep"].flatten()}

    def split(tokens: Tensor) -> Tensor:
        return tokens.reshape(frames, -1, tokens.shape[-1])

    def join(tokens: Tensor) -> Tensor:
        return tokens.reshape(1, -1, tokens.shape[-1])

    model.register_forward_pre_hook(one_timestep_per_entry, with_kwargs=True)
    block = model.blocks[0]
    block.register_forward_pre_hook(lambda _, args: (split(args[0]), *args[1:]))
    for attention in (block.attn1, block.attn2):
        attention.register_forward_pre_hook(lambda _, args: (join(args[0]), *args[1:]))
        attention.register_forward_hook(lambda _, args, output: split(output))
