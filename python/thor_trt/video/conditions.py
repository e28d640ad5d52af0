"""How an image reaches the transformer, which differs between Wan's variants."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from thor_trt.video.vae import Vae


@dataclass(frozen=True)
class Condition:
    """Text-to-video has neither."""

    extra_channels: np.ndarray | None = None  # I2V appends these to the latents.
    first_latents: np.ndarray | None = None  # TI2V holds frame 0 at these, with a timestep of 0.


def encode_image(
    vae: Vae, variant: str, image: np.ndarray, frames: int, stride: Sequence[int]
) -> Condition:
    if variant == "ti2v":
        return Condition(first_latents=vae.encode([image]))
    latents = vae.encode([image, *itertools.repeat(np.zeros_like(image), frames - 1)])
    # One channel for each of the video frames that a latent frame stands for: 1 if it is given.
    given = np.zeros((1, stride[0], *latents.shape[2:]), np.float32)
    given[:, :, 0] = 1
    return Condition(extra_channels=np.concatenate([given, latents], axis=1))
