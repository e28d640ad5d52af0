"""The sizes and lengths that a video model takes, and the latents' shape for each."""

from __future__ import annotations

import math
import numbers
from collections.abc import Sequence
from dataclasses import dataclass

from thor_trt.command_line import Size
from thor_trt.errors import Error
from thor_trt.limits import MAX_POSITIONS, fits_attention
from thor_trt.models.description import Fields

_USUAL_PROPORTIONS = ((16, 9), (3, 2), (4, 3), (1, 1))  # Of photos.


def whole_number(name: str, value: object) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise Error(f"{name} must be a whole number, not {value!r}.")
    return int(value)


@dataclass(frozen=True)
class Geometry:
    """Triples are frames, height and width, as in the manifest."""

    stride: Sequence[int]
    patch: Sequence[int]
    tiled: bool

    @classmethod
    def of(cls, manifest: Fields) -> Geometry:
        config = manifest["config"]
        return cls(config["vae_stride"], config["patch"], manifest["options"]["attention"] == "vsa")

    def latent_size(self, width: int, height: int, frames: int) -> tuple[int, int, int]:
        in_time, down, across = self.stride
        return (frames - 1) // in_time + 1, height // down, width // across

    def video_size(self, latent_size: Sequence[int]) -> tuple[int, int, int]:
        """The width, the height and the frames."""
        (frames, rows, columns), (in_time, down, across) = latent_size, self.stride
        return columns * across, rows * down, (frames - 1) * in_time + 1

    def grid(self, width: int, height: int, frames: int) -> list[int]:
        sizes = zip(self.latent_size(width, height, frames), self.patch, strict=True)
        return [size // patch for size, patch in sizes]

    def _nearest_size(self, width: int, height: int) -> tuple[int, int]:
        across, down = self.size_steps()
        return _nearest_multiple(width, across), _nearest_multiple(height, down)

    def size_like(self, width: int, height: int, area: int) -> tuple[int, int]:
        """The valid size of about this aspect ratio that has at most about `area` pixels."""
        across, down = self.size_steps()
        columns = max(1, math.isqrt(area * width // height) // across)
        rows = max(1, math.isqrt(area * height // width) // down)
        return columns * across, rows * down

    def usual_sizes(self, default: Sequence[int]) -> list[Size]:
        """The default size and the usual proportions at its area, each wide and tall."""
        width, height = default
        wide = [(width, height), *(self.size_like(*x, width * height) for x in _USUAL_PROPORTIONS)]
        return list(dict.fromkeys([*(Size(*x) for x in wide), *(Size(*x[::-1]) for x in wide)]))

    def check(self, width: int, height: int, frames: int) -> None:
        """Raises Error with the nearest values that the model takes."""
        problems, in_time = [], self.stride[0]
        if (nearest := self._nearest_size(width, height)) != (width, height):
            across, down = self.size_steps()
            problems.append(
                f"the size {width}x{height} does not suit this model, whose widths are multiples "
                f"of {across} and heights of {down}: the nearest is {nearest[0]}x{nearest[1]}"
            )
        if (below := max(1, frames - (frames - 1) % in_time)) != frames:
            problems.append(
                f"{frames} frames do not suit this model, whose videos have {in_time}n+1: "
                f"use {below} or {below + in_time}"
            )
        if problems:
            raise Error(f"{'; and '.join(problems)}.")
        self._check_not_too_large(width, height, frames)

    def _check_not_too_large(self, width: int, height: int, frames: int) -> None:
        wanted, rows, columns = self.grid(width, height, frames)
        lengths = range(MAX_POSITIONS, 0, -1)
        fitting = (n for n in lengths if fits_attention((n, rows, columns), self.tiled))
        if not (longest := next(fitting, 0)):
            raise Error(f"the size {width}x{height} is too large for even one frame. Use less.")
        if wanted > longest:
            raise Error(
                f"{frames} frames are too many for attention at {width}x{height}. "
                f"Use at most {(longest - 1) * self.stride[0] + 1}, or a smaller size."
            )

    def size_steps(self) -> tuple[int, int]:
        return self.stride[2] * self.patch[2], self.stride[1] * self.patch[1]


def _nearest_multiple(size: int, step: int) -> int:
    return max(1, (size + (step - 1) // 2) // step) * step
