"""Reads a diffusers `scheduler_config.json`, and refuses what the samplers would get wrong."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from thor_trt.errors import Error
from thor_trt.video import schedules

_UNIPC, _EULER = "UniPCMultistepScheduler", "FlowMatchEulerDiscreteScheduler"
# The one supported value of each setting that changes the result. An absent one is taken as such.
_COMMON = {
    "num_train_timesteps": schedules.TRAINING_TIMESTEPS,
    "shift_terminal": None,
    "use_beta_sigmas": False,
    "use_dynamic_shifting": False,
    "use_exponential_sigmas": False,
    "use_karras_sigmas": False,
}
_SUPPORTED: dict[str, Mapping[str, object]] = {
    _UNIPC: _COMMON
    | {
        "disable_corrector": [],
        "final_sigmas_type": "zero",
        "lower_order_final": True,
        "predict_x0": True,
        "prediction_type": "flow_prediction",
        "solver_p": None,
        "solver_type": "bh2",
        "thresholding": False,
        "use_flow_sigmas": True,
    },
    _EULER: _COMMON | {"invert_sigmas": False, "stochastic_sampling": False},
}
_FIX = "Use a preset, or export with Wan's own scheduler_config.json."


@dataclass(frozen=True)
class Scheduler:
    sampler: str
    order: int
    shift: float
    schedule: Callable[[int, float], schedules.Schedule]  # From the steps and the shift.


def read_scheduler(config: Mapping[str, Any]) -> Scheduler:
    name = config.get("_class_name")
    if name not in (_UNIPC, _EULER):
        raise Error(f"the checkpoint's scheduler is {name!r}, not {_UNIPC} or {_EULER}. {_FIX}")
    for key, supported in _SUPPORTED[name].items():
        if (value := config.get(key, supported)) != supported:
            raise Error(
                f"the checkpoint's scheduler has {key}={value!r}, not {supported!r}. {_FIX}"
            )
    if name == _EULER:
        return Scheduler("euler", 1, _shift(config, "shift"), schedules.for_flow_match_euler)
    if (order := config.get("solver_order", 2)) not in (1, 2, 3):
        raise Error(f"the checkpoint's scheduler has solver_order={order!r}, not 1 to 3. {_FIX}")
    return Scheduler("unipc", int(order), _shift(config, "flow_shift"), schedules.for_unipc)


def _shift(config: Mapping[str, Any], key: str) -> float:
    shift, least, most = config.get(key, 1.0), schedules.LEAST_SHIFT, schedules.MOST_SHIFT
    if type(shift) not in (int, float) or not least <= shift <= most:
        raise Error(
            f"the checkpoint's scheduler has {key}={shift!r}, not a number from {least} to {most}. "
            f"{_FIX}"
        )
    return float(shift)
