"""EasyCache (arXiv 2507.02860): while the velocity barely changes, reuse the last one."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from thor_trt.video.sampling import Step

EXACT_FIRST_STEPS = 7


class StepCache:
    """For one video. Ask `reuse` at every step, and `record` each that it declines."""

    def __init__(self, threshold: float, steps: Sequence[Step]) -> None:
        self._threshold, self._steps = threshold, steps
        self.calls_saved = 0
        self._previous = np.zeros(())  # The latents of the step before.
        self._computed: tuple[np.ndarray, np.ndarray] | None = None  # Latents and velocity.
        self._residual = np.zeros(())  # Its guided velocity less its latents.
        self._sensitivity: float | None = None  # Of that velocity, relatively, to the latents.
        self._drift = 0.0  # The estimate of its relative change since.

    def reuse(self, index: int, latents: np.ndarray) -> np.ndarray | None:
        """The step's guided velocity, or None if the model must run."""
        step, previous, self._previous = self._steps[index], self._previous, latents.copy()
        if step.expert != self._steps[index - 1].expert:  # One says nothing about the other.
            self._computed = self._sensitivity = None
        if self._sensitivity is None or not EXACT_FIRST_STEPS <= index < len(self._steps) - 1:
            return None
        self._drift += self._sensitivity * _size(latents - previous)
        if not self._drift < self._threshold:
            return None
        self.calls_saved += step.calls
        return latents + self._residual

    def record(self, prompted: np.ndarray, guided: np.ndarray) -> None:
        """The velocity under the prompt alone, which decides, and the one that the sampler gets."""
        latents = self._previous
        if self._computed:
            scale = _size(latents - self._computed[0]) * _size(prompted)
            self._sensitivity = _size(prompted - self._computed[1]) / scale if scale else None
        self._computed, self._residual, self._drift = (latents, prompted), guided - latents, 0.0


def _size(x: np.ndarray) -> float:
    return float(np.abs(x).mean())
