"""The shapes that photos usually have, and what is lost in fitting one to a video."""

from __future__ import annotations

from collections.abc import Sequence

from thor_trt.video.geometry import Geometry

Size = tuple[int, int]

NOTABLE_CROP = 0.1
_USUAL = ((16, 9), (3, 2), (4, 3), (1, 1))


def usual_sizes(geometry: Geometry, default: Sequence[int]) -> list[Size]:
    """The default size and the usual proportions at its area, each wide and tall."""
    area = default[0] * default[1]
    wide = [(default[0], default[1]), *(geometry.size_like(*shape, area) for shape in _USUAL)]
    return list(dict.fromkeys([*wide, *((height, width) for width, height in wide)]))


def cropped_share(image: Sequence[int], video: Sequence[int]) -> float:
    """Of an image that is scaled to cover the video. Both are a width and a height."""
    less, more = sorted((image[0] * video[1], image[1] * video[0]))
    return 1 - less / more
