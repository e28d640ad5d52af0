"""The calls of a bundle's graphs that are counted, from a video's size or a context's length."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass

import onnx

from thor_trt import contracts
from thor_trt.bundle.manifest import TEXT_ENCODER, Manifest
from thor_trt.bundle.shapes import Shapes, dimensions
from thor_trt.errors import Error
from thor_trt.models.qwen import MODEL, PREFILL_TOKENS, cache_capacity
from thor_trt.video.geometry import Geometry

_VIDEO_SIZE = (832, 480)  # For a bundle of transformers alone, which states none.


@dataclass(frozen=True)
class Sizes:
    """None takes the bundle's own."""

    size: tuple[int, int] | None = None
    frames: int | None = None
    sparsity: float | None = None
    context: int | None = None


@dataclass(frozen=True)
class Step:
    label: str
    inputs: Shapes
    kept_blocks: int = 0


def steps(manifest: Manifest, part: str, model: onnx.ModelProto, sizes: Sizes) -> list[Step]:
    if manifest["model"] == MODEL:
        if (sizes.size, sizes.frames, sizes.sparsity) != (None, None, None):
            raise Error("--size, --frames and --sparsity are for video. Qwen takes --context.")
        return _language_steps(manifest, model, sizes.context)
    if sizes.context is not None:
        raise Error("--context is for language models. Wan takes --size, --frames and --sparsity.")
    video = _video_step(manifest, model, sizes)  # Refuses bad sizes, whatever the part.
    return [Step("one prompt", {}) if part == TEXT_ENCODER else video]


def _video_step(manifest: Manifest, model: onnx.ModelProto, sizes: Sizes) -> Step:
    config, geometry = manifest["config"], Geometry.of(manifest)
    width, height = sizes.size or config.get("default_size", _VIDEO_SIZE)
    trained_frames = config.get("default_frames", 121 if config["per_frame_timestep"] else 81)
    frames = trained_frames if sizes.frames is None else sizes.frames
    sparsity = manifest["options"]["sparsity"] if sizes.sparsity is None else sizes.sparsity
    if sizes.sparsity and manifest["options"]["attention"] == "mxfp8":
        raise Error("MXFP8 attention is always dense. Leave out --sparsity.")
    geometry.check(width, height, frames)

    latents, grid = (
        geometry.latent_size(width, height, frames),
        geometry.grid(width, height, frames),
    )
    tokens = math.prod(grid)
    if geometry.tiled:
        kept = contracts.kept_tiles(grid, sparsity)
    else:
        kept = contracts.kept_blocks(tokens, sparsity)
    free = {
        "hidden_states": (1, 0, *latents),
        "timestep": (1, latents[0]),
        "encoder_hidden_states": (1, config["text_tokens"]),
    }
    attention = f"sparsity {sparsity:g}" if sparsity else "dense"
    label = f"one call at {width}x{height}, {frames} frames ({tokens} tokens, {attention})"
    return Step(label, _fill(model, free), kept)


def _language_steps(manifest: Manifest, model: onnx.ModelProto, context: int | None) -> list[Step]:
    longest = manifest["config"]["max_positions"]
    context = min(PREFILL_TOKENS, longest) if context is None else cache_capacity(context, longest)

    def step(label: str, tokens: int) -> Step:
        free = {"input_ids": (1, tokens)}
        inputs = _fill(model, free, others=(1, 0, context))  # Only caches have a free third axis.
        return Step(f"{label}, to a context of {context}", inputs)

    prompt = min(context, PREFILL_TOKENS)
    return [step("a decode step", 1), step(f"a prefill of {prompt} tokens", prompt)]


def _fill(
    model: onnx.ModelProto, free: Mapping[str, tuple[int, ...]], others: tuple[int, ...] = ()
) -> Shapes:
    """The inputs' shapes, each dynamic axis taken from `free` by name, or else from `others`."""
    shapes = {}
    for value in model.graph.input:
        if given := free.get(value.name, others):
            sizes = dict(enumerate(given))
            declared = enumerate(dimensions(value.type))
            shapes[value.name] = tuple(size or sizes.get(axis, 1) for axis, size in declared)
    return shapes
