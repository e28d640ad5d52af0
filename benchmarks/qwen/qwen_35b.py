"""Qwen3.6-35B-A3B, whole, at batch 1, in the formats of its NVFP4 release."""

from __future__ import annotations

from dataclasses import replace

from benchmarks.common.row import Row
from benchmarks.common.timing import require_gpu
from benchmarks.qwen.qwen_config import MOE_35B
from benchmarks.qwen.random_model import OPTIONS, Plans
from benchmarks.qwen.single_answer import usual_rows
from export.qwen.config import Config
from export.rounding.precision import Layer

_FORMATS = {
    r"shared_expert\.": Layer("nvfp4"),
    r"\.experts\.|lm_head": Layer("nvfp4", rounds_inputs=False),
}


def plans(config: Config = MOE_35B) -> Plans:
    return Plans.of(config, replace(OPTIONS, drafter=True), _FORMATS)


def run() -> list[Row]:
    require_gpu()
    return usual_rows("qwen_35b", plans(), gib=29)
