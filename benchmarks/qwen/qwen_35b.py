"""Qwen3.6-35B-A3B, whole, at batch 1, in the formats of its NVFP4 release."""

from __future__ import annotations

from dataclasses import replace

from benchmarks.common.row import Row
from benchmarks.common.timing import require_gpu
from benchmarks.qwen.qwen_config import MOE_35B
from benchmarks.qwen.random_model import OPTIONS, Plans
from benchmarks.qwen.single_answer import usual_rows


def plans() -> Plans:
    return Plans.of(MOE_35B, replace(OPTIONS, drafter=True), {r"shared_expert\.|lm_head": "nvfp4"})


def run() -> list[Row]:
    require_gpu()
    return usual_rows("qwen_35b", plans(), gib=29)
