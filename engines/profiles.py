"""Video sizes and lengths as ranges of a Wan transformer's input shapes."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from thor_trt.errors import Error

Shapes = dict[str, tuple[int, ...]]
DeclaredShapes = Mapping[str, tuple[int | None, ...]]  # None stands for a dynamic dimension.


class Size(NamedTuple):
    width: int
    height: int

    def __str__(self) -> str:
        return f"{self.width}x{self.height}"


@dataclass(frozen=True)
class Profile:
    """The shapes of the dynamic inputs. TensorRT tunes for `largest`."""

    label: str
    smallest: Shapes
    largest: Shapes


def wan_profiles(
    config: Mapping[str, Any],
    inputs: DeclaredShapes,
    sizes: Sequence[Size] | None,
    frames: int | None,
) -> list[Profile]:
    """One profile for each size, from a single frame up to `frames`. `config` is the manifest's."""
    frame_stride, height_stride, width_stride = config["vae_stride"]
    _, patch_height, patch_width = config["patch"]
    step = Size(width_stride * patch_width, height_stride * patch_height)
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
            name: _resolve(name, declared, dynamic.get(name, ()))
            for name, declared in inputs.items()
            if None in declared
        }

    profiles = []
    for size in dict.fromkeys(sizes or _default_sizes(step)):
        _check_size(size, step)
        longest = shapes(size, (frames - 1) // frame_stride + 1)
        profiles.append(Profile(f"{size}, up to {frames} frames", shapes(size, 1), longest))
    return profiles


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
    name: str, declared: tuple[int | None, ...], dynamic: tuple[int | None, ...]
) -> tuple[int, ...]:
    pairs = zip(declared, dynamic, strict=False)
    shape = tuple(size for fixed, free in pairs if (size := fixed or free) is not None)
    if not len(shape) == len(declared) == len(dynamic):
        raise Error(f"the input {name!r} is not one of a Wan transformer. Export the model again.")
    return shape
