"""The denoising loop, and what steers it. Only latents and velocities cross to and from the GPU."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from thor_trt.errors import Error
from thor_trt.runtime.backend import DeviceArray
from thor_trt.video.canvas import Canvas
from thor_trt.video.sampling import Sampling, Step
from thor_trt.video.step_cache import StepCache
from thor_trt.video.transformer import WanTransformer
from thor_trt.video.vae import Vae


@dataclass(frozen=True)
class Condition:
    """What the encoders make of the prompts and the image. It is the same at every step."""

    texts: Sequence[np.ndarray]  # The prompt and, if any step is guided, the negative one.
    extra_channels: np.ndarray | None = None  # I2V appends these to the latents.
    first_latents: np.ndarray | None = None  # TI2V starts with these, at a timestep of 0.

    def with_frames(self, vae: Vae, variant: str, canvas: Canvas) -> Condition:
        first, last = canvas.first_frames, canvas.last_frames
        if variant == "ti2v":
            return replace(self, first_latents=vae.encode(first))
        unknown = canvas.frames - len(first) - len(last)
        latents = vae.encode([*first, *itertools.repeat(np.zeros_like(first[0]), unknown), *last])
        # One channel for each of the video frames that a latent frame stands for: 1 if it is given.
        # The first latent frame stands for only one.
        flags = [1] * (vae.frames_per_latent - 1 + len(first)) + [0] * unknown + [1] * len(last)
        given = np.array(flags, np.float32).reshape(-1, vae.frames_per_latent).T
        mask = np.broadcast_to(given[None, ..., None, None], (1, len(given), *latents.shape[2:]))
        return replace(self, extra_channels=np.concatenate([mask, latents], axis=1))

    @property
    def held(self) -> slice:
        """The latent frames that are given."""
        return slice(0 if self.first_latents is None else self.first_latents.shape[2])

    def hold_first_frames(self, latents: np.ndarray) -> np.ndarray:
        if self.first_latents is not None:
            latents[:, :, self.held] = self.first_latents
        return latents


def denoise(
    experts: Mapping[str, WanTransformer],
    sampling: Sampling,
    condition: Condition,
    noises: Iterator[np.ndarray],
    cache: StepCache | None = None,
) -> Iterator[np.ndarray]:
    """The normalised latents after each step, which the next step may overwrite.

    It starts from the first of `noises`, and overwrites that too.
    """
    expert = next(iter(experts.values()))  # They all take the same inputs.
    # The first noise is still being drawn meanwhile.
    texts = [expert.upload("encoder_hidden_states", text) for text in condition.texts]
    sampler = sampling.start(next(noises), noises)
    latents = condition.hold_first_frames(next(sampler))
    velocity = _GuidedVelocity(experts, condition, texts, latents.shape, cache)
    for index, step in enumerate(sampling.steps):
        with np.errstate(over="ignore", invalid="ignore"):
            found = cache.reuse(index, latents) if cache else None
            if found is None:
                found = velocity(latents, step, sampling.sparsity_at(index))
            latents = sampler.send(found)
        if not np.isfinite(latents).all():
            raise Error(
                f"the latents stopped being finite at step {index + 1} of {len(sampling.steps)} "
                f"({step.expert}, timestep {step.timestep:g}). Check the bundle with `python "
                "-m export verify`; then try less guidance or a higher --precision."
            )
        yield condition.hold_first_frames(latents)


class _GuidedVelocity:
    """The GPU idles between steps, so all that one video's steps share is made once."""

    def __init__(
        self,
        experts: Mapping[str, WanTransformer],
        condition: Condition,
        texts: Sequence[DeviceArray],
        shape: tuple[int, ...],
        cache: StepCache | None,
    ) -> None:
        self._experts, self._texts, self._cache = experts, texts, cache
        self._velocities = np.empty((2, *shape), np.float32)
        self._noisy = np.ones(1 if condition.first_latents is None else shape[2], np.float32)
        self._noisy[condition.held] = 0
        self._input = None
        if condition.extra_channels is not None:
            extra = condition.extra_channels.astype(next(iter(experts.values())).latent_type)
            self._input = np.concatenate([np.zeros(shape, extra.dtype), extra], axis=1)

    def __call__(self, latents: np.ndarray, step: Step, sparsity: float) -> np.ndarray:
        if self._input is not None:
            self._input[:, : latents.shape[1]] = latents
            latents = self._input
        expert, texts = self._experts[step.expert], self._texts[: step.calls]
        kept = expert.kept_blocks(latents.shape, sparsity)
        samples = expert.predict(latents, self._noisy * step.timestep, texts, kept)
        for buffer, sample in zip(self._velocities, samples, strict=False):
            np.copyto(buffer, sample.numpy())
        velocity, negative = self._velocities
        prompted = velocity.copy() if self._cache else velocity
        if step.guided:
            velocity -= negative
            velocity *= step.guidance
            velocity += negative
        if self._cache:
            self._cache.record(prompted, velocity)
        return velocity
