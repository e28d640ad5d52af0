"""One engine to build, checked and complete before TensorRT is involved."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

from engines.profiles import Profile
from thor_trt.contracts import Op

# TensorRT's default is all of the GPU's memory, which on Thor is all of the system's.
WORKSPACE_MIB = 16 * 1024


@dataclass(frozen=True)
class Job:
    onnx: Path
    engine: Path
    timing_cache: Path
    weight_bytes: int
    profiles: list[Profile]
    plugins: dict[str, Op]  # By node name.
