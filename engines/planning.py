"""From a bundle and the user's options to checked jobs. It needs no TensorRT."""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path

import onnx

from engines import graph, profiles
from engines.job import Job
from engines.profiles import Shapes, Size
from thor_trt.bundle import bound_weights
from thor_trt.bundle.manifest import TEXT_ENCODER, VAE_DECODER, VAE_ENCODER, Manifest, read_manifest
from thor_trt.bundle.onnx_files import external_weights, read_model
from thor_trt.bundle.shapes import static_shape, tensor_types
from thor_trt.runtime.trt.records import PartPaths, Profile
from thor_trt.video.transformer import kept_blocks

LARGE_PART_BYTES = 2**28  # Of plugin weights. Every released model has more.


def plan_jobs(
    bundle: Path,
    sizes: Sequence[Size] | None,
    frames: int | None,
    max_context: int | None = None,
    embed_weights: bool = False,
) -> list[Job]:
    manifest = read_manifest(bundle)
    folder = bundle.absolute()  # The parser finds the weights from the ONNX file's path.
    paths = {part: PartPaths.of(folder, manifest, part) for part in manifest["parts"]}
    models = {part: read_model(paths[part].onnx) for part in paths}
    jobs, large = [], 0 if os.environ.get(bound_weights.BIND_VARIABLE) else LARGE_PART_BYTES
    for part, model in models.items():
        shapes = _profiles(manifest, part, models, sizes, frames, max_context)
        for profile in shapes:
            graph.check_volumes(model, profile.largest, profile.label)
        total = sum(weight["bytes"] for weight in external_weights(model).values())
        bound = sum(weight["bytes"] for weight in bound_weights.bindings(model).values())
        if embed_weights or bound < large:
            bound = 0
        cache, plugins = folder / "timing.cache", graph.plugin_ops(model)
        kept = (
            _kept_blocks(manifest, shapes) if "kept_blocks" in graph.declared_inputs(model) else 0
        )
        jobs.append(Job(paths[part], cache, shapes, plugins, total - bound, bound, kept))
    return jobs


def _kept_blocks(manifest: Manifest, shapes: Sequence[Profile]) -> int:
    sides = zip(shapes[0].optimum["hidden_states"][2:], manifest["config"]["patch"], strict=True)
    grid = [side // patch for side, patch in sides]
    return kept_blocks(manifest, grid, manifest["options"]["sparsity"])


def _profiles(
    manifest: Manifest,
    part: str,
    models: dict[str, onnx.ModelProto],
    sizes: Sequence[Size] | None,
    frames: int | None,
    max_context: int | None,
) -> list[Profile]:
    config, inputs = manifest["config"], graph.declared_inputs(models[part])
    if manifest["model"] != "wan22":
        return profiles.qwen_profiles(config, inputs, sizes, frames, max_context)
    profiles.refuse_max_context(max_context)
    if part == TEXT_ENCODER:
        return []
    for first, later in VAE_DECODER, VAE_ENCODER:
        if part in (first, later):
            starts = profiles.vae_profiles(config, graph.declared_inputs(models[first]), sizes)
            if part == first:
                return starts
            own = profiles.vae_profiles(config, inputs, sizes)
            return [_with_caches(*pair, models[first]) for pair in zip(own, starts, strict=True)]
    return profiles.wan_profiles(config, inputs, sizes, frames, manifest["options"]["attention"])


def _with_caches(profile: Profile, start: Profile, first: onnx.ModelProto) -> Profile:
    """A VAE's later graph also takes the caches that its first graph gives."""
    outputs = {value.name for value in first.graph.output}

    def caches(inputs: Shapes) -> Shapes:
        return {
            name.removeprefix("next_"): static_shape(name, kind)
            for name, kind in tensor_types(first, inputs)
            if name in outputs and name.startswith("next_")
        }

    largest = profile.largest | caches(start.largest)
    if not start.tuned:
        return Profile(profile.label, largest, largest)
    smallest = profile.smallest | caches(start.smallest)
    return Profile(profile.label, smallest, largest, profile.tuned | caches(start.tuned))
