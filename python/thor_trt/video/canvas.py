"""A video's size, length and first frame, checked and completed before any work."""

from __future__ import annotations

import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from thor_trt.bundle.manifest import Manifest
from thor_trt.errors import Error
from thor_trt.models.geometry import Geometry, whole_number
from thor_trt.models.wan import EXPERTS, VAE_DECODER, VAE_ENCODER, wan_pipeline_config
from thor_trt.runtime.backend import Backend
from thor_trt.video.images import ImageSource, first_frame, read_image

Size = tuple[int, int]

NOTABLE_CROP = 0.1

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Canvas:
    width: int
    height: int
    frames: int
    image: np.ndarray | None  # [height, width, 3] in [-1, 1].
    latent_shape: tuple[int, ...]
    grid: list[int]  # Of tokens.


def choose_canvas(
    manifest: Manifest,
    backend: Backend,
    width: int | None,
    height: int | None,
    frames: int | None,
    image: ImageSource | None,
) -> Canvas:
    config, geometry = wan_pipeline_config(manifest), Geometry.of(manifest)
    if image is None and config["variant"] == "i2v":
        raise Error("this is an image-to-video model, so give it an image to start from.")
    if image is not None and config["variant"] == "t2v":
        raise Error("this is a text-to-video model. For an image, export i2v-a14b or ti2v-5b.")
    picture = None if image is None else read_image(image)
    experts = [name for name in EXPERTS if name in manifest["parts"]]
    built = [
        geometry.video_size(shape[2:])
        for expert in experts
        for shape in backend.built_for(expert, "hidden_states")
    ]
    if frames is None:
        frames = min([config["default_frames"], *(longest for _, _, longest in built)])
    frames = whole_number("frames", frames)

    if width is not None and height is not None:
        sizes = [(whole_number("width", width), whole_number("height", height))]
    elif width is not None or height is not None:
        raise Error("give both the width and the height, or neither.")
    else:
        offered = [size[:2] for size in built]
        for part in VAE_DECODER:  # The experts may have no engines.
            offered += [geometry.video_size(x[2:])[:2] for x in backend.built_for(part, "latents")]
        image_size = None if picture is None else picture.size
        sizes = _sizes_by_fit(geometry, config["default_size"], image_size, offered)

    refusals = []
    for size in sizes:  # Engines take only the sizes that they were built for.
        width, height = size
        shape = (1, len(config["latents_mean"]), *geometry.latent_size(width, height, frames))
        try:
            geometry.check(width, height, frames)
            _check_engines(manifest, backend, experts, shape, None if picture is None else size)
        except Error as refusal:
            refusals.append(refusal)
            continue
        first = None
        if picture is not None:
            first = first_frame(picture, width, height)
            _report_crop(geometry, picture.size, size, bool(built or refusals))
        return Canvas(width, height, frames, first, shape, geometry.grid(width, height, frames))
    raise refusals[0]


def _sizes_by_fit(
    geometry: Geometry, default: list[int], image: Size | None, offered: list[Size]
) -> list[Size]:
    """The best first. `offered` has the sizes that the engines are tuned for."""
    wide, tall = default
    area, shape = wide * tall, image or (wide, tall)
    if offered and image:  # One profile may take them all.
        offered = [*offered, *geometry.usual_sizes(default)]

    def misfit(size: Size) -> tuple[float, ...]:
        """While the crop is slight, the area counts for more."""
        crop, doublings = cropped_share(shape, size), abs(math.log2(math.prod(size) / area))
        return max(crop, NOTABLE_CROP), round(doublings), crop, doublings, size[0] < size[1]

    ideal = geometry.size_like(*image, area) if image else (wide, tall)
    return [ideal, *sorted(dict.fromkeys(offered), key=misfit)]


def _report_crop(geometry: Geometry, image: Size, video: Size, has_engines: bool) -> None:
    if (share := cropped_share(image, video)) <= NOTABLE_CROP:
        return
    better = geometry.size_like(*image, math.prod(video))
    advice = ""
    if cropped_share(image, better) < share:
        engines = ", if the engines are built for it" if has_engines else ""
        advice = f" The size {better[0]}x{better[1]} keeps more{engines}."
    message = "%.0f%% of the %dx%d image is cropped to fit %dx%d.%s"
    logger.warning(message, 100 * share, *image, *video, advice)


def _check_engines(
    manifest: Manifest,
    backend: Backend,
    experts: list[str],
    latent_shape: tuple[int, ...],
    image: Size | None,
) -> None:
    _, latent_channels, frames, *size = latent_shape
    channels = latent_channels
    if manifest["config"]["variant"] == "i2v":
        channels = 2 * channels + manifest["config"]["vae_stride"][0]
    for expert in experts:  # First, since their refusals also give the length.
        backend.check(expert, {"hidden_states": (1, channels, frames, *size)})
    for part in VAE_DECODER:
        backend.check(part, {"latents": (1, latent_channels, 1, *size)})
    for part, count in zip(VAE_ENCODER, (1, manifest["config"]["vae_stride"][0]), strict=True):
        if image and part in manifest["parts"]:
            backend.check(part, {"frames": (count, image[1], image[0], 3)})


def cropped_share(image: Sequence[int], video: Sequence[int]) -> float:
    """Of an image that is scaled to cover the video. Both are a width and a height."""
    less, more = sorted((image[0] * video[1], image[1] * video[0]))
    return 1 - less / more
