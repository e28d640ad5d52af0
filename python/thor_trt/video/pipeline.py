"""`thor_trt.WanPipeline`."""

from __future__ import annotations

import contextlib
import itertools
import logging
import math
import os
import time
from collections.abc import Iterator, Sequence
from typing import Any, Self

import numpy as np
from tqdm import tqdm

from thor_trt.errors import Error
from thor_trt.models.wan import (
    MODEL,
    NEGATIVE_PROMPT,
    TEXT_ENCODER,
    VAE_DECODER,
    VAE_ENCODER,
    wan_pipeline_config,
)
from thor_trt.runtime.loading import open_backend
from thor_trt.video import noise
from thor_trt.video.canvas import Canvas, choose_canvas
from thor_trt.video.denoising import Condition, denoise
from thor_trt.video.images import ImageSource
from thor_trt.video.prompts import clean_prompt
from thor_trt.video.sampling import Guidance, Sampling, choose_sampling
from thor_trt.video.text_encoder import TextEncoder
from thor_trt.video.transformer import WanTransformer
from thor_trt.video.vae import Vae

logger = logging.getLogger(__name__)

_BAR = "{desc} {percentage:3.0f}%|{bar}| {n_fmt}/{total_fmt} {unit}, {remaining} left"
_SLOW_ON_CPU = 10_000  # Tokens.


class WanPipeline:
    """Makes videos from a Wan bundle. The first call loads the parts, and later ones reuse them.

    `backend` is as for `thor_trt.load`. `progress` draws bars on standard error. `fps` is the
    model's frame rate. Of the last call, `seed` is the seed and `timings` has each stage's seconds.
    `close`, or the end of a `with` block, frees the parts.
    """

    def __init__(
        self, folder: str | os.PathLike[str], backend: str = "auto", *, progress: bool = False
    ) -> None:
        self._manifest, self._backend = open_backend(folder, backend, MODEL)
        self._config = wan_pipeline_config(self._manifest)
        self._text_encoder = TextEncoder(self._backend, self._manifest, folder)
        self._vae = Vae(self._backend, self._manifest)
        self._experts: dict[str, WanTransformer] = {}
        self._progress = progress
        self._backend.close_with(self)
        self.backend = self._backend.name
        self.fps = self._config["fps"]
        self.timings: dict[str, float] = {}
        self.seed: int | None = None
        self._closed = False

    def close(self) -> None:
        """Frees the weights, engines and CUDA graphs. No video can be made afterwards."""
        self._closed = True
        self._experts.clear()
        self._backend.close_all()

    def __enter__(self) -> Self:
        self._check_open()
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __call__(
        self,
        prompt: str,
        negative_prompt: str | None = None,
        *,
        image: ImageSource | None = None,
        width: int | None = None,
        height: int | None = None,
        frames: int | None = None,
        preset: str | None = None,
        steps: int | None = None,
        guidance: Guidance | None = None,
        shift: float | None = None,
        sparsity: float | None = None,
        dense_steps: int | None = None,
        seed: int | None = None,
        latents: Any = None,
    ) -> np.ndarray:
        """uint8 RGB frames [F, H, W, 3]. docs/reference/generate.md explains the arguments."""
        self._check_open()
        sampling = choose_sampling(
            self._manifest, preset, steps, guidance, shift, sparsity, dense_steps
        )
        prompts = _prompts(prompt, negative_prompt, sampling)
        canvas = choose_canvas(self._manifest, self._backend, width, height, frames, image)
        shape = canvas.latent_shape
        given = [] if latents is None else [noise.given_noise(self._backend, latents, shape)]
        self.seed = seed = noise.choose_seed(seed)
        drawn = noise.draw_ahead(seed, shape, 1 + sampling.fresh_noises - len(given))
        logger.info(
            "%dx%d, %d frames; %s; seed %d.",
            canvas.width,
            canvas.height,
            canvas.frames,
            sampling,
            seed,
        )
        if self.backend == "reference" and math.prod(canvas.grid) > _SLOW_ON_CPU:
            logger.warning("This is very slow on a CPU. To try it out, use 96x64 and 9 frames.")

        self.timings = {}
        self._load(sampling, canvas)
        condition = self._encode(prompts, canvas)
        denoised = self._denoise(sampling, condition, itertools.chain(given, drawn))
        return self._decode(denoised, canvas)

    def _check_open(self) -> None:
        if self._closed:
            raise Error("this pipeline was closed. Make a new WanPipeline.")

    def _load(self, sampling: Sampling, canvas: Canvas) -> None:
        """All at once, so that a damaged part or too little memory shows before any work."""
        graphs = 1 if canvas.frames == 1 else 2
        parts = [TEXT_ENCODER, *VAE_DECODER[:graphs]]
        if canvas.image is not None:
            parts += VAE_ENCODER[: 1 if self._config["variant"] == "ti2v" else graphs]
        with self._stage("loading"):
            for step in sampling.steps:
                if step.expert not in self._experts:
                    graph = self._backend.open(step.expert)
                    self._experts[step.expert] = WanTransformer(graph, self._manifest)
            for part in parts:
                self._backend.open(part)

    def _encode(self, prompts: Sequence[str], canvas: Canvas) -> Condition:
        with self._stage("text encoder"):
            condition = Condition([self._text_encoder(prompt) for prompt in prompts])
        if canvas.image is None:
            return condition
        with self._stage("VAE encoder"):
            variant = self._config["variant"]
            return condition.with_image(self._vae, variant, canvas.image, canvas.frames)

    def _denoise(
        self, sampling: Sampling, condition: Condition, noises: Iterator[np.ndarray]
    ) -> np.ndarray:
        with self._stage("denoising"), self._bar("Denoising", len(sampling.steps), "steps") as bar:
            for latents in denoise(self._experts, sampling, condition, noises):  # noqa: B007
                bar.update()
        return latents

    def _decode(self, latents: np.ndarray, canvas: Canvas) -> np.ndarray:
        video, done = np.empty((canvas.frames, canvas.height, canvas.width, 3), np.uint8), 0
        with self._stage("VAE decoder"), self._bar("Decoding", canvas.frames, "frames") as bar:
            for chunk in self._vae.decode(latents):
                video[done : done + len(chunk)] = chunk
                done += len(chunk)
                bar.update(len(chunk))
        return video

    @contextlib.contextmanager
    def _stage(self, name: str) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self._backend.synchronize()
        self.timings[name] = time.perf_counter() - start

    def _bar(self, name: str, total: int, unit: str) -> tqdm:
        return tqdm(desc=name, total=total, unit=unit, bar_format=_BAR, disable=not self._progress)


def _prompts(prompt: str, negative: str | None, sampling: Sampling) -> list[str]:
    prompts = [clean_prompt(prompt)]
    cleaned = clean_prompt(NEGATIVE_PROMPT if negative is None else negative, "the negative prompt")
    if any(step.guided for step in sampling.steps):
        prompts.append(cleaned)
    elif cleaned and negative is not None:
        logger.warning("The negative prompt has no effect, since the guidance is not above 1.")
    return prompts
