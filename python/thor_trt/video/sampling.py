"""How to denoise: the caller's choices, then the preset's, then the checkpoint's."""

from __future__ import annotations

import math
import numbers
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from thor_trt.bundle.manifest import Manifest
from thor_trt.contracts.attention import check_sparsity
from thor_trt.errors import Error
from thor_trt.models.geometry import whole_number
from thor_trt.models.wan import (
    EXPERTS,
    PRESETS,
    STOCK_SHIFT,
    USUAL_STEP_CACHE,
    Preset,
    defaults_for,
    wan_pipeline_config,
)
from thor_trt.video import samplers, schedules
from thor_trt.video.scheduler_config import read_scheduler
from thor_trt.video.schedules import LEAST_SHIFT, MOST_SHIFT, TRAINING_TIMESTEPS, Schedule

Guidance = float | Sequence[float]


@dataclass(frozen=True)
class Step:
    timestep: float
    expert: str
    guidance: float

    @property
    def guided(self) -> bool:
        return self.guidance > 1

    @property
    def calls(self) -> int:
        """Of the expert."""
        return 2 if self.guided else 1


@dataclass(frozen=True)
class Sampling:
    sampler: str
    order: int  # UniPC's.
    shift: float
    sigmas: tuple[float, ...]
    steps: tuple[Step, ...]
    sparsity: float
    dense_steps: int  # So many steps come before the sparsity starts.
    guidance: tuple[float, float]  # At high noise, then at low.
    step_cache: float  # Its threshold. 0 turns it off.

    @property
    def fresh_noises(self) -> int:
        """How many the sampler takes on its way."""
        return len(self.steps) - 1 if self.sampler == "dmd" else 0

    def sparsity_at(self, index: int) -> float:
        return self.sparsity if index >= self.dense_steps else 0.0

    def start(self, latents: np.ndarray, noises: Iterator[np.ndarray]) -> samplers.Sampler:
        if self.sampler == "unipc":
            return samplers.unipc(latents, self.sigmas, self.order)
        if self.sampler == "dmd":
            return samplers.dmd(latents, self.sigmas, noises)
        return samplers.euler(latents, self.sigmas)

    def __str__(self) -> str:
        scales = dict.fromkeys(f"{s.guidance:g}" if s.guided else "none" for s in self.steps)
        start = f" from step {self.dense_steps + 1}" if self.sparsity and self.dense_steps else ""
        return (
            f"sampler {self.sampler}, steps {len(self.steps)}, shift {self.shift:g}, "
            f"guidance {' then '.join(scales)}, sparsity {self.sparsity:g}{start}"
        )


def choose_sampling(
    manifest: Manifest,
    preset: str | None = None,
    steps: int | None = None,
    guidance: Guidance | None = None,
    shift: float | None = None,
    sparsity: float | None = None,
    dense_steps: int | None = None,
    step_cache: float | None = None,
) -> Sampling:
    config = wan_pipeline_config(manifest)
    boundary = config["boundary_ratio"]
    chosen = _preset(manifest, preset)
    usual = defaults_for(config)
    scales = usual.guidance
    steps = whole_number("steps", (chosen.steps or usual.steps) if steps is None else steps)
    if not 1 <= steps <= TRAINING_TIMESTEPS:
        raise Error(f"steps must be from 1 to {TRAINING_TIMESTEPS}, not {steps}.")
    if (guidance := chosen.guidance if guidance is None else guidance) is not None:
        scales = _guidance(guidance, two_experts=boundary is not None)
    sampler, order, shift, schedule = _schedule(
        config["scheduler"], chosen, steps, shift, usual.shift
    )

    if boundary is None:
        high_noise_steps = steps
    elif chosen.high_noise_steps and chosen.steps:
        high_noise_steps = math.ceil(steps * chosen.high_noise_steps / chosen.steps)
    else:
        high_noise_steps = sum(t >= boundary * TRAINING_TIMESTEPS for t in schedule.timesteps)
    plan = tuple(
        Step(timestep, EXPERTS[index >= high_noise_steps], scales[index >= high_noise_steps])
        for index, timestep in enumerate(schedule.timesteps)
    )
    if absent := [step.expert for step in plan if step.expert not in manifest["parts"]]:
        raise Error(
            f"this bundle lacks {absent[0]}, which {len(absent)} of the {steps} steps need. "
            "Export both experts: --model HIGH --model LOW."
        )
    sparsity = _sparsity(manifest["options"], preset, chosen, sparsity)
    dense_steps = _dense_steps(manifest, chosen, steps, dense_steps)
    if (threshold := 0.0 if step_cache is None else _number("step_cache", step_cache)) < 0:
        raise Error(f"the step cache's threshold must be 0 or more, such as {USUAL_STEP_CACHE}.")
    return Sampling(
        sampler, order, shift, schedule.sigmas, plan, sparsity, dense_steps, scales, threshold
    )


def _preset(manifest: Manifest, name: str | None) -> Preset:
    if name is None:
        try:
            return Preset(**manifest["config"].get("preset") or {})
        except TypeError:
            raise Error(
                "this release cannot read the bundle's preset. Name one, or none."
            ) from None
    if name not in (*PRESETS, "none"):
        raise Error(f"there is no preset {name!r}; use one of {', '.join(PRESETS)}, or none.")
    return PRESETS.get(name, Preset())


def _schedule(
    scheduler: Mapping[str, Any],
    preset: Preset,
    steps: int,
    shift: float | None,
    makers_shift: float,
) -> tuple[str, int, float, Schedule]:
    """The sampler's name and order, the shift, and the schedule."""
    own = None if preset.sampler else read_scheduler(scheduler)
    if shift is None:
        shift = own.shift if own else preset.shift
        if own and shift == STOCK_SHIFT:
            shift = makers_shift
    shift = _number("shift", shift)
    if not LEAST_SHIFT <= shift <= MOST_SHIFT:
        raise Error(f"shift must be from {LEAST_SHIFT} to {MOST_SHIFT}, not {shift:g}.")
    if own:
        return own.sampler, own.order, shift, own.schedule(steps, shift)
    if preset.sampler not in ("euler", "dmd"):
        raise Error(f"this release has no sampler {preset.sampler!r}. Name a preset, or none.")
    if not preset.timesteps:
        return preset.sampler, 1, shift, schedules.even(steps, shift)
    if steps != len(preset.timesteps):
        raise Error(
            f"this preset's weights were trained for exactly {len(preset.timesteps)} steps. "
            f"Leave the steps out, or use the preset none for {steps}."
        )
    return preset.sampler, 1, shift, schedules.at_timesteps(preset.timesteps, shift)


def _guidance(given: Guidance, two_experts: bool) -> tuple[float, float]:
    values = given if isinstance(given, tuple | list) else [given]
    scales = [_number("guidance", value) for value in values]
    if len(scales) not in (1, 2) or min(scales) < 0:
        raise Error(f"guidance must be one or two numbers of 0 or more, not {given}.")
    if scales[0] != scales[-1] and not two_experts:
        raise Error("this model has one expert, so give one number for the guidance.")
    return scales[0], scales[-1]


def _sparsity(
    options: Mapping[str, Any], name: str | None, preset: Preset, given: float | None
) -> float:
    attention = _attention(options)
    if given is not None:
        sparsity = given
    elif name is None or name == (options.get("preset") or "none"):
        sparsity = options["sparsity"]  # Export's own options may have overridden its preset.
    elif preset.sparsity and preset.vsa != (attention == "vsa"):
        raise Error(
            f"the preset {name} was trained with another kind of sparsity than this bundle's "
            f"attention ({attention}). Export with --preset {name}, or give a sparsity."
        )
    else:
        sparsity = preset.sparsity
    return checked_sparsity(options, sparsity)


def _attention(options: Mapping[str, Any]) -> str:
    return options["attention"] if options["plugins"] else "--no-plugins"


def checked_sparsity(options: Mapping[str, Any], given: float) -> float:
    """`options` are the manifest's."""
    sparsity, attention = _number("sparsity", given), _attention(options)
    check_sparsity(sparsity)
    if sparsity and attention in ("mxfp8", "--no-plugins"):
        raise Error(
            f"this bundle's attention ({attention}) is always dense. "
            "Use a sparsity of 0, or export with --attention fp8."
        )
    return sparsity


def trained_sparse(manifest: Manifest) -> bool:
    return bool((manifest["config"].get("preset") or {}).get("sparsity"))


def _dense_steps(manifest: Manifest, preset: Preset, steps: int, given: int | None) -> int:
    """The first steps lay out the scene, and suffer most from sparsity that was not trained."""
    if given is None:
        return 0 if preset.sparsity or trained_sparse(manifest) else math.ceil(steps / 3)
    if not 0 <= (count := whole_number("dense_steps", given)) <= steps:
        raise Error(f"the dense steps must be from 0 to the video's {steps} steps, not {count}.")
    return count


def _number(name: str, value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or not math.isfinite(value):
        raise Error(f"{name} must be a finite number, not {value!r}.")
    return float(value)
