"""Video sizes and context lengths as ranges of a graph's input shapes."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from thor_trt.errors import Error
from thor_trt.runtime.context import LOGIT_ROWS, PREFILL_TOKENS, cache_capacity
from thor_trt.runtime.trt.records import Profile

Shapes = dict[str, tuple[int, ...]]
DeclaredShapes = Mapping[str, tuple[int | None, ...]]  # None stands for a dynamic dimension.


class Size(NamedTuple):
    width: int
    height: int

    def __str__(self) -> str:
        return f"{self.width}x{self.height}"


def wan_profiles(
    config: Mapping[str, Any],
    inputs: DeclaredShapes,
    sizes: Sequence[Size] | None,
    frames: int | None,
) -> list[Profile]:
    """One profile for each size, from a single frame up to `frames`. `config` is the manifest's."""
    frame_stride, height_stride, width_stride = config["vae_stride"]
    if frames is None:
        frames = 121 if config["per_frame_timestep"] else 81  # As the models were trained.
    _check_frames(frames, frame_stride)

    def shapes(size: Size, latent_frames: int) -> Shapes:
        grid = (latent_frames, size.height // height_stride, size.width // width_stride)
        dynamic = {
            "hidden_states": (1, None, *grid),
            "timestep": (1, latent_frames),
            "encoder_hidden_states": (1, config["text_tokens"], None),
        }
        return {
            name: _resolve(name, declared, dynamic.get(name, ()), "Wan transformer")
            for name, declared in inputs.items()
            if None in declared
        }

    profiles = []
    for size in _video_sizes(config, sizes):
        longest = shapes(size, (frames - 1) // frame_stride + 1)
        profiles.append(Profile(f"{size}, up to {frames} frames", shapes(size, 1), longest))
    return profiles


def vae_profiles(
    config: Mapping[str, Any], inputs: DeclaredShapes, sizes: Sequence[Size] | None
) -> list[Profile]:
    """One profile for each size, without the caches. A call's frames do not depend on --frames."""
    _, height_stride, width_stride = config["vae_stride"]
    profiles = []
    for size in _video_sizes(config, sizes):
        dynamic = {
            "latents": (1, None, 1, size.height // height_stride, size.width // width_stride),
            "frames": (None, size.height, size.width, 3),
        }
        shapes = {
            name: _resolve(name, inputs[name], shape, "Wan VAE")
            for name, shape in dynamic.items()
            if name in inputs
        }
        profiles.append(Profile(str(size), shapes, shapes))
    return profiles


def qwen_profiles(
    config: Mapping[str, Any],
    inputs: DeclaredShapes,
    sizes: Sequence[Size] | None,
    frames: int | None,
    max_context: int | None,
) -> list[Profile]:
    """Prefill, then decode, for one sequence. They share the state, so its size is fixed."""
    if sizes or frames is not None:
        raise Error("--size and --frames are for video. A language model takes --max-context.")
    capacity = cache_capacity(max_context, config["max_positions"])

    def shapes(tokens: int, rows: int) -> Shapes:
        dynamic = {"input_ids": (1, tokens), "logit_rows": (rows,)}
        state = (1, None, capacity, None)  # Only the caches have a second dynamic size.
        return {
            name: _resolve(name, declared, dynamic.get(name, state[: len(declared)]), "Qwen model")
            for name, declared in inputs.items()
        }

    tokens = min(PREFILL_TOKENS, capacity)
    longest, single = shapes(tokens, min(LOGIT_ROWS, tokens)), shapes(1, 1)
    return [
        Profile(f"prefill, up to {tokens} tokens a call", single, longest),
        Profile(f"decode, in a context of {capacity}", single, single),
    ]


def refuse_max_context(max_context: int | None) -> None:
    if max_context is not None:
        raise Error("--max-context is for language models. Wan takes --size and --frames.")


def _video_sizes(config: Mapping[str, Any], sizes: Sequence[Size] | None) -> list[Size]:
    _, height_stride, width_stride = config["vae_stride"]
    _, patch_height, patch_width = config["patch"]
    step = Size(width_stride * patch_width, height_stride * patch_height)
    for size in sizes or ():
        _check_size(size, step)
    own = [Size(*config["default_size"])] if "default_size" in config else []  # The miniature's.
    return list(dict.fromkeys(sizes or [*_default_sizes(step), *own]))


def _default_sizes(step: Size) -> list[Size]:
    sizes = [Size(832, 480), Size(480, 832), Size(1280, 720), Size(720, 1280)]
    return [Size(w - w % step.width, h - h % step.height) for w, h in sizes]


def _check_size(size: Size, step: Size) -> None:
    nearest = Size(*(max(s, (n + (s - 1) // 2) // s * s) for n, s in zip(size, step, strict=True)))
    if size != nearest:
        raise Error(
            f"--size {size} does not suit this model, whose widths are multiples of {step.width} "
            f"and heights of {step.height}. The nearest size is {nearest}."
        )


def _check_frames(frames: int, stride: int) -> None:
    below = max(1, frames - (frames - 1) % stride)
    if frames != below:
        raise Error(
            f"--frames {frames} does not suit this model, whose videos have {stride}n+1 frames. "
            f"Use {below} or {below + stride}."
        )


def _resolve(
    name: str, declared: tuple[int | None, ...], dynamic: tuple[int | None, ...], model: str
) -> tuple[int, ...]:
    pairs = zip(declared, dynamic, strict=False)
    shape = tuple(size for fixed, free in pairs if (size := fixed or free) is not None)
    if not len(shape) == len(declared) == len(dynamic):
        raise Error(f"the input {name!r} is not one of a {model}. Export the model again.")
    return shape
