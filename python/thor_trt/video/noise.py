"""A seed's noise, which is the same on every backend."""

from __future__ import annotations

import secrets
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from thor_trt.errors import Error
from thor_trt.models.geometry import whole_number
from thor_trt.runtime.backend import Backend


def choose_seed(given: int | None) -> int:
    """A random one is short enough to type."""
    seed = secrets.randbits(32) if given is None else whole_number("seed", given)
    if seed < 0:
        raise Error(f"the seed must be 0 or more, not {seed}.")
    return seed


def draw_ahead(seed: int, shape: tuple[int, ...], count: int) -> Iterator[np.ndarray]:
    """Draws in a thread while the device is busy: a draw takes tens of milliseconds."""
    generator, thread = np.random.default_rng(seed), ThreadPoolExecutor(1)
    noises = thread.map(lambda _: generator.standard_normal(shape, np.float32), range(count))
    thread.shutdown(wait=False)
    return noises


def given_noise(backend: Backend, latents: Any, shape: tuple[int, ...]) -> np.ndarray:
    """A copy of the caller's latents, as FP32."""
    noise = backend.upload(latents, np.dtype(np.float32), name="latents").numpy()
    if noise.shape not in (shape, shape[1:]):
        raise Error(
            f"latents has the shape {list(noise.shape)}; this size and length need {list(shape)}."
        )
    if not np.isfinite(noise).all():
        raise Error("latents holds NaN or infinity; give standard normal noise.")
    return noise.reshape(shape)
