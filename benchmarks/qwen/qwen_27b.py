"""The dense Qwen3.8-27B, whole, at batch 1, in the formats that its NVFP4 release exports to."""

from __future__ import annotations

from dataclasses import replace

from benchmarks.common.row import Row
from benchmarks.common.timing import require_gpu
from benchmarks.qwen.qwen_config import DENSE_27B
from benchmarks.qwen.random_model import OPTIONS, Plans
from benchmarks.qwen.single_answer import usual_rows


def plans() -> Plans:
    return Plans.of(
        DENSE_27B, replace(OPTIONS, dense="nvfp4", drafter=True), {"in_proj_(qkv|z)|lm_head": "fp8"}
    )


def run() -> list[Row]:
    require_gpu()
    return usual_rows("qwen_27b", plans(), gib=29)
