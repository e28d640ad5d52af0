"""From a bundle and the user's options to checked jobs. It needs no TensorRT."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from engines import graph
from engines.job import Job
from engines.profiles import Size, qwen_profiles, refuse_max_context, wan_profiles
from thor_trt.bundle import read_manifest


def plan_jobs(
    bundle: Path, sizes: Sequence[Size] | None, frames: int | None, max_context: int | None = None
) -> list[Job]:
    manifest = read_manifest(bundle)
    folder = bundle.absolute()  # The parser finds the weights from the ONNX file's path.
    jobs = []
    for name, part in manifest["parts"].items():
        model = graph.read_model(folder / part["onnx"])
        config, inputs = manifest["config"], graph.declared_inputs(model)
        if manifest["model"] == "wan22":
            refuse_max_context(max_context)
            profiles = wan_profiles(config, inputs, sizes, frames)
        else:
            profiles = qwen_profiles(config, inputs, sizes, frames, max_context)
        for profile in profiles:
            graph.check_volumes(model, profile.largest, profile.label)
        jobs.append(
            Job(
                onnx=folder / part["onnx"],
                engine=folder / f"{name}.engine",
                timing_cache=folder / "timing.cache",
                weight_bytes=manifest["files"][part["data"]],
                profiles=profiles,
                plugins=graph.plugin_ops(model),
            )
        )
    return jobs
