"""The denoising loop. Only the latents and the velocity cross between host and device."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy as np

from thor_trt.errors import Error
from thor_trt.runtime.backend import Backend, DeviceArray
from thor_trt.video.conditions import Condition
from thor_trt.video.sampling import Sampling, Step


class Denoiser:
    """The experts, with all that stays the same during one video."""

    def __init__(
        self,
        backend: Backend,
        expert: str,
        texts: Mapping[str, np.ndarray],
        condition: Condition,
        kept_blocks: Sequence[int],
        latent_shape: tuple[int, ...],
    ) -> None:
        """`texts` has the encoded "prompt" and, if any step is guided, the "negative" one.

        `kept_blocks` has a count for each step.
        """
        ports = backend.open(expert).inputs
        self._backend = backend
        self._first_latents = condition.first_latents
        self._texts = {
            name: backend.upload(text, ports["encoder_hidden_states"].dtype)
            for name, text in texts.items()
        }
        self._kept_blocks = kept_blocks
        self._sparsity_inputs: dict[int, dict[str, DeviceArray]] = {
            count: {"kept_blocks": backend.upload([count], ports["kept_blocks"].dtype)}
            if "kept_blocks" in ports
            else {}
            for count in set(kept_blocks)
        }
        per_frame = len(ports["timestep"].shape) == 2
        self._noisy = np.ones((1, latent_shape[2]) if per_frame else 1, np.float32)
        if condition.first_latents is not None:
            self._noisy[:, 0] = 0
        self._input_type = ports["hidden_states"].dtype
        self._velocities = np.empty((2, *latent_shape), np.float32)
        self._input = None
        if condition.extra_channels is not None:
            extra = condition.extra_channels.astype(self._input_type)
            self._input = np.concatenate([np.zeros(latent_shape, extra.dtype), extra], axis=1)

    def run(
        self,
        sampling: Sampling,
        latents: np.ndarray,
        noises: Iterator[np.ndarray],
        on_step: Callable[[], object],
    ) -> np.ndarray:
        """From noise, which it overwrites, to the video's normalised latents."""
        sampler = sampling.start(latents, noises)
        latents = self._with_first_frame(next(sampler))
        for number, step in enumerate(sampling.steps, 1):
            with np.errstate(over="ignore", invalid="ignore"):
                latents = sampler.send(self._velocity(latents, step, self._kept_blocks[number - 1]))
            if not np.isfinite(latents).all():
                raise Error(
                    f"the latents stopped being finite at step {number} of {len(sampling.steps)} "
                    f"({step.expert}, timestep {step.timestep:g}). Check the bundle with `python "
                    "-m export verify`; then try less guidance or a higher --precision."
                )
            latents = self._with_first_frame(latents)
            on_step()
        return latents

    def _with_first_frame(self, latents: np.ndarray) -> np.ndarray:
        if self._first_latents is not None:
            latents[:, :, :1] = self._first_latents
        return latents

    def _velocity(self, latents: np.ndarray, step: Step, kept_blocks: int) -> np.ndarray:
        if self._input is not None:
            self._input[:, : latents.shape[1]] = latents
            latents = self._input
        graph = self._backend.open(step.expert)
        inputs = self._sparsity_inputs[kept_blocks] | {
            "hidden_states": self._backend.upload(latents, self._input_type),
            "timestep": self._backend.upload(self._noisy * step.timestep, np.dtype(np.float32)),
        }
        # Both calls are enqueued before either result is waited for.
        samples = [
            graph.run(inputs | {"encoder_hidden_states": self._texts[text]})["sample"]
            for text in (("prompt", "negative") if step.guided else ("prompt",))
        ]
        velocity, negative = self._velocities
        for buffer, sample in zip(self._velocities, samples, strict=False):
            np.copyto(buffer, sample.numpy())
        if step.guided:
            velocity -= negative
            velocity *= step.guidance
            velocity += negative
        return velocity
