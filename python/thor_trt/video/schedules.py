"""The noise levels that a sampler walks down. At level sigma, x = (1-sigma) video + sigma noise."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

TRAINING_TIMESTEPS = 1000
LEAST_SHIFT, MOST_SHIFT = 0.01, 100
_BELOW_ONE = 1 - 1e-6  # UniPC takes the logarithm of 1 - sigma.


@dataclass(frozen=True)
class Schedule:
    timesteps: tuple[float, ...]  # What the model is told at each step.
    sigmas: tuple[float, ...]  # The level before each step, then 0.


def for_unipc(steps: int, shift: float) -> Schedule:
    """As diffusers' UniPCMultistepScheduler, which truncates the timesteps."""
    sigmas = _shifted(np.linspace(1, 1 / TRAINING_TIMESTEPS, steps + 1)[:-1], shift)
    sigmas[0] = _BELOW_ONE
    return _schedule(np.trunc(sigmas * TRAINING_TIMESTEPS), sigmas)


def for_flow_match_euler(steps: int, shift: float) -> Schedule:
    """As diffusers' FlowMatchEulerDiscreteScheduler, which shifts its lowest level twice."""
    lowest = _training_levels(shift)[-1]
    sigmas = _shifted(np.linspace(1, lowest, steps), shift)
    return _schedule(sigmas * TRAINING_TIMESTEPS, sigmas)


def even(steps: int, shift: float) -> Schedule:
    """LightX2V's distilled models: 1, 3/4, 1/2 and 1/4 for four steps, then shifted."""
    sigmas = _shifted(np.linspace(1, 0, steps + 1)[:-1], shift)
    return _schedule(sigmas * TRAINING_TIMESTEPS, sigmas)


def at_timesteps(timesteps: Sequence[float], shift: float) -> Schedule:
    """FastWan: each timestep has the nearest of the levels used in training."""
    levels, wanted = _training_levels(shift), np.asarray(timesteps, np.float64)
    nearest = np.abs(levels * TRAINING_TIMESTEPS - wanted[:, None]).argmin(axis=1)
    return _schedule(wanted, levels[nearest])


def _training_levels(shift: float) -> np.ndarray:
    return _shifted(np.arange(TRAINING_TIMESTEPS, 0, -1) / TRAINING_TIMESTEPS, shift)


def _shifted(sigmas: np.ndarray, shift: float) -> np.ndarray:
    return shift * sigmas / (1 + (shift - 1) * sigmas)


def _schedule(timesteps: np.ndarray, sigmas: np.ndarray) -> Schedule:
    return Schedule(tuple(timesteps.tolist()), (*sigmas.tolist(), 0.0))
