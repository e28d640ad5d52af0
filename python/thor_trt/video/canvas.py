"""A video's size, length and given frames, checked and completed before any work."""

from __future__ import annotations

import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from PIL import Image

from thor_trt.bundle.manifest import Manifest
from thor_trt.errors import Error
from thor_trt.models.geometry import Geometry, whole_number
from thor_trt.models.wan import DECODERS, EXPERTS, FAST_DECODER, VAE_ENCODER, wan_pipeline_config
from thor_trt.runtime.backend import Backend
from thor_trt.video.clips import ClipSource, clip_size, read_clip
from thor_trt.video.images import ImageSource, as_signal, fitted, read_image

Size = tuple[int, int]

NOTABLE_CROP = 0.1
CARRIED_FRAMES = 5  # Of a clip's end. They fill two latent frames, the fewest that show motion.

_LARGEST_TRAINED_AREA = 1280 * 720

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Canvas:
    width: int
    height: int
    frames: int
    latent_shape: tuple[int, ...]
    grid: list[int]  # Of tokens.
    # The given frames at each end, [height, width, 3] in [-1, 1].
    first_frames: Sequence[np.ndarray] = ()
    last_frames: Sequence[np.ndarray] = ()
    clip: Sequence[np.ndarray] = ()  # What it continues, as bytes. That ends in `first_frames`.


def choose_canvas(
    manifest: Manifest,
    backend: Backend,
    width: int | None,
    height: int | None,
    frames: int | None,
    image: ImageSource | None,
    last_image: ImageSource | None = None,
    clip: ClipSource | None = None,
    decoder: str = "full",
) -> Canvas:
    config, geometry = wan_pipeline_config(manifest), Geometry.of(manifest)
    _check_variant(config["variant"], *(x is not None for x in (image, last_image, clip)))
    decoders = decoder_parts(manifest, decoder)
    picture, last = (None if x is None else read_image(x) for x in (image, last_image))
    start_size = picture.size if picture else None
    if clip is not None:
        start_size = clip_size(clip, config["fps"])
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
        for part in decoders:  # The experts may have no engines.
            offered += [geometry.video_size(x[2:])[:2] for x in backend.built_for(part, "latents")]
        sizes = _sizes_by_fit(geometry, config["default_size"], start_size, offered)
        if clip is not None and start_size and _is_a_video_size(geometry, start_size):
            sizes.insert(0, start_size)

    refusals = []
    for size in sizes:  # Engines take only the sizes that they were built for.
        width, height = size
        shape = (1, len(config["latents_mean"]), *geometry.latent_size(width, height, frames))
        try:
            geometry.check(width, height, frames)
            _check_engines(manifest, backend, experts, decoders, shape, start_size and size)
        except Error as refusal:
            refusals.append(refusal)
            continue
        if start_size:
            _report_crop(geometry, start_size, size, bool(built or refusals))
        canvas = Canvas(width, height, frames, shape, geometry.grid(width, height, frames))
        earlier = [] if clip is None else read_clip(clip, width, height, config["fps"])
        return _with_frames(canvas, picture, last, earlier)
    raise refusals[0]


def decoder_parts(manifest: Manifest, decoder: str) -> Sequence[str]:
    if not isinstance(decoder, str) or decoder not in DECODERS:
        raise Error(f"there is no decoder {decoder!r}; use {' or '.join(DECODERS)}.")
    if decoder == "fast" and FAST_DECODER not in manifest["parts"]:
        name = "taew2_1" if manifest["config"]["vae_stride"][1] == 8 else "taew2_2"
        raise Error(f"this bundle has no fast decoder. Export it with --fast-decoder {name}.")
    return DECODERS[decoder]


def _check_variant(variant: str, image: bool, last_image: bool, clip: bool) -> None:
    if variant == "t2v" and (image or last_image or clip):
        what = "a clip" if clip else "an image"
        raise Error(f"this is a text-to-video model. For {what}, export i2v-a14b or ti2v-5b.")
    if variant == "ti2v" and last_image:
        raise Error("TI2V takes no last image. Leave it out, or export i2v-a14b.")
    if variant == "i2v" and not (image or clip):
        raise Error("this is an image-to-video model, so give it an image to start from.")
    if image and clip:
        raise Error("a video starts from an image or continues a clip. Give only one of them.")


def _is_a_video_size(geometry: Geometry, size: Size) -> bool:
    """Whether the model may have made a clip of this size, which is then kept."""
    whole = all(side % step == 0 for side, step in zip(size, geometry.size_steps(), strict=True))
    return whole and math.prod(size) <= _LARGEST_TRAINED_AREA


def _with_frames(
    canvas: Canvas, first: Image.Image | None, last: Image.Image | None, clip: list[np.ndarray]
) -> Canvas:
    size = canvas.width, canvas.height
    start = clip[-CARRIED_FRAMES if len(clip) >= CARRIED_FRAMES else -1 :]
    start += [fitted(first, *size)] if first else []
    if (clip or last) and canvas.frames <= len(start):
        raise Error(
            f"all {canvas.frames} frames of this video would be given ones. "
            f"Ask for {len(start) + 4} or more."
        )
    if last and (share := cropped_share(last.size, size)) > NOTABLE_CROP:
        logger.warning("%.0f%% of the last image is cropped to fit %dx%d.", 100 * share, *size)
    end = [as_signal(fitted(last, *size))] if last else []
    return replace(canvas, first_frames=[*map(as_signal, start)], last_frames=end, clip=clip)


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
    decoders: Sequence[str],
    latent_shape: tuple[int, ...],
    image: Size | None,
) -> None:
    _, latent_channels, frames, *size = latent_shape
    channels = latent_channels
    if manifest["config"]["variant"] == "i2v":
        channels = 2 * channels + manifest["config"]["vae_stride"][0]
    for expert in experts:  # First, since their refusals also give the length.
        backend.check(expert, {"hidden_states": (1, channels, frames, *size)})
    for part in decoders:
        backend.check(part, {"latents": (1, latent_channels, 1, *size)})
    for part, count in zip(VAE_ENCODER, (1, manifest["config"]["vae_stride"][0]), strict=True):
        if image and part in manifest["parts"]:
            backend.check(part, {"frames": (count, image[1], image[0], 3)})


def cropped_share(image: Sequence[int], video: Sequence[int]) -> float:
    """Of an image that is scaled to cover the video. Both are a width and a height."""
    less, more = sorted((image[0] * video[1], image[1] * video[0]))
    return 1 - less / more
