"""One engine to build, checked and complete before TensorRT is involved."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from engines import graph
from engines.profiles import Profile, Size, wan_profiles
from thor_trt.bundle import read_manifest
from thor_trt.contracts import Op

# TensorRT's default is all of the GPU's memory, which on Thor is all of the system's.
WORKSPACE_MIB = 16 * 1024
TIMING_CACHE = "timing.cache"


@dataclass(frozen=True)
class Job:
    onnx: Path
    engine: Path
    timing_cache: Path
    weight_bytes: int
    profiles: list[Profile]
    plugins: dict[str, Op]  # By node name.


def plan_jobs(bundle: Path, sizes: Sequence[Size] | None, frames: int | None) -> list[Job]:
    manifest = read_manifest(bundle)
    folder = bundle.absolute()  # The parser finds the weights from the ONNX file's path.
    jobs = []
    for name, part in manifest["parts"].items():
        model = graph.read_model(folder / part["onnx"])
        profiles = wan_profiles(manifest["config"], graph.declared_inputs(model), sizes, frames)
        for profile in profiles:
            graph.check_volumes(model, profile.largest, profile.label)
        jobs.append(
            Job(
                onnx=folder / part["onnx"],
                engine=folder / f"{name}.engine",
                timing_cache=folder / TIMING_CACHE,
                weight_bytes=manifest["files"][part["data"]],
                profiles=profiles,
                plugins=graph.plugin_ops(model),
            )
        )
    return jobs
