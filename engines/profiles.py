"""Video sizes and context lengths as ranges of a graph's input shapes."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from thor_trt.errors import Error
from thor_trt.models.qwen import LOGIT_ROWS, PREFILL_TOKENS, cache_capacity
from thor_trt.runtime.trt.records import Profile
from thor_trt.video.geometry import Geometry
from thor_trt.video.proportions import usual_sizes

Shapes = dict[str, tuple[int, ...]]
DeclaredShapes = Mapping[str, tuple[int | None, ...]]  # None stands for a dynamic dimension.


class Size(NamedTuple):
    width: int
    height: int

    def __str__(self) -> str:
        return f"{self.width}x{self.height}"


class _Range(NamedTuple):
    """The sizes of one profile."""

    smallest: Size
    tuned: Size
    largest: Size

    def __str__(self) -> str:
        if self.smallest == self.largest:
            return str(self.tuned)
        sides = f"{min(self.smallest)} to {max(self.largest)}"
        return f"{self.tuned} and other proportions with sides of {sides}"

    def tuned_shapes(self, shapes: Callable[[Size], Shapes]) -> Shapes:
        return {} if self.smallest == self.largest else shapes(self.tuned)


def wan_profiles(
    config: Mapping[str, Any],
    inputs: DeclaredShapes,
    sizes: Sequence[Size] | None,
    frames: int | None,
    attention: str,
) -> list[Profile]:
    """One profile for each size, from a single frame up to `frames`. `config` is the manifest's."""
    geometry = _geometry(config, tiled=attention == "vsa")
    if frames is None:
        frames = 121 if config["per_frame_timestep"] else 81  # As the models were trained.

    def shapes(size: Size, length: int = frames) -> Shapes:
        grid = geometry.latent_size(*size, length)
        dynamic = {
            "hidden_states": (1, None, *grid),
            "timestep": (1, grid[0]),
            "encoder_hidden_states": (1, config["text_tokens"], None),
        }
        return {
            name: _resolve(name, declared, dynamic.get(name, ()), "Wan transformer")
            for name, declared in inputs.items()
            if None in declared
        }

    return [
        Profile(
            f"{span}, up to {frames} frames",
            shapes(span.smallest, 1),
            shapes(span.largest),
            span.tuned_shapes(shapes),
        )
        for span in _video_ranges(config, geometry, sizes, frames)
    ]


def vae_profiles(
    config: Mapping[str, Any], inputs: DeclaredShapes, sizes: Sequence[Size] | None
) -> list[Profile]:
    """One profile for each size, without the caches. A call's frames do not depend on --frames."""
    geometry = _geometry(config, tiled=False)

    def shapes(size: Size) -> Shapes:
        dynamic = {
            "latents": (1, None, *geometry.latent_size(*size, 1)),
            "frames": (None, size.height, size.width, 3),
        }
        return {
            name: _resolve(name, inputs[name], shape, "Wan VAE")
            for name, shape in dynamic.items()
            if name in inputs
        }

    return [
        Profile(str(span), shapes(span.smallest), shapes(span.largest), span.tuned_shapes(shapes))
        for span in _video_ranges(config, geometry, sizes, 1)
    ]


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


def _video_ranges(
    config: Mapping[str, Any], geometry: Geometry, sizes: Sequence[Size] | None, frames: int
) -> list[_Range]:
    """Refuses what the pipeline would. Each profile adds a whole build, so the default is one."""
    if sizes:
        ranges = [_Range(size, size, size) for size in dict.fromkeys(sizes)]
    else:
        trained = (1280, 704) if config["per_frame_timestep"] else (832, 480)
        default = Size(*config.get("default_size", trained))
        takes_image = config.get("variant", "t2v") != "t2v"
        served = usual_sizes(geometry, default) if takes_image else [default]
        widths, heights = zip(*served, strict=True)
        ranges = [_Range(Size(min(widths), min(heights)), default, Size(max(widths), max(heights)))]
    for span in ranges:
        geometry.check(*span.tuned, frames)
        geometry.check(*span.largest, frames)
    return ranges


def _geometry(config: Mapping[str, Any], *, tiled: bool) -> Geometry:
    return Geometry(config["vae_stride"], config["patch"], tiled)


def _resolve(
    name: str, declared: tuple[int | None, ...], dynamic: tuple[int | None, ...], model: str
) -> tuple[int, ...]:
    pairs = zip(declared, dynamic, strict=False)
    shape = tuple(size for fixed, free in pairs if (size := fixed or free) is not None)
    if not len(shape) == len(declared) == len(dynamic):
        raise Error(f"the input {name!r} is not one of a {model}. Export the model again.")
    return shape
