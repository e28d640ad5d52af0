"""A video's size, length and first frame, checked and completed before any work."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from thor_trt.bundle import VAE_DECODER, Manifest, wan_pipeline_config
from thor_trt.errors import Error
from thor_trt.runtime.backend import Backend
from thor_trt.video.geometry import Geometry, whole_number
from thor_trt.video.images import ImageSource, first_frame, read_image
from thor_trt.video.sampling import EXPERTS

Size = tuple[int, int]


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
    built = [geometry.video_size(x[2:]) for x in backend.built_for(experts[0], "hidden_states")]
    if frames is None:
        frames = min([config["default_frames"], *(longest for _, _, longest in built)])
    frames = whole_number("frames", frames)

    if width is not None and height is not None:
        sizes = [(whole_number("width", width), whole_number("height", height))]
    elif width is not None or height is not None:
        raise Error("give both the width and the height, or neither.")
    else:
        wide, tall = config["default_size"]
        area, upright = wide * tall, picture is not None and picture.width < picture.height
        sizes = [(wide, tall) if picture is None else geometry.size_like(*picture.size, area)]
        sizes += sorted(
            (size[:2] for size in built),
            key=lambda x: ((x[0] < x[1]) != upright, abs(x[0] * x[1] - area)),
        )

    refusals = []
    for width, height in sizes:  # Engines take only the sizes that they were built for.
        shape = (1, len(config["latents_mean"]), *geometry.latent_size(width, height, frames))
        try:
            geometry.check(width, height, frames)
            _check_engines(manifest, backend, experts, shape)
        except Error as refusal:
            refusals.append(refusal)
            continue
        first = None if picture is None else first_frame(picture, width, height)
        return Canvas(width, height, frames, first, shape, geometry.grid(width, height, frames))
    raise refusals[0]


def _check_engines(
    manifest: Manifest, backend: Backend, experts: list[str], latent_shape: tuple[int, ...]
) -> None:
    _, latent_channels, frames, *size = latent_shape
    channels = latent_channels
    if manifest["config"]["variant"] == "i2v":
        channels = 2 * channels + manifest["config"]["vae_stride"][0]
    for expert in experts:  # First, since their refusals also give the length.
        backend.check(expert, {"hidden_states": (1, channels, frames, *size)})
    backend.check(VAE_DECODER[0], {"latents": (1, latent_channels, 1, *size)})
