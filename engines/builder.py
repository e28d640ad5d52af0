"""The child process that drives TensorRT. It writes only into a scratch folder."""

from __future__ import annotations

import dataclasses
import json
import pickle
import re
import signal
import sys
from collections.abc import Collection
from pathlib import Path
from types import ModuleType
from typing import Any

import onnx

from engines import block, block_check, callbacks, toolchain
from engines.job import Job
from thor_trt.bundle import adjustable, bound_weights
from thor_trt.bundle.onnx_files import runs_at_many_sizes
from thor_trt.errors import Error
from thor_trt.runtime.trt import plan_file
from thor_trt.runtime.trt.network import parse

ENGINE, CACHE, MESSAGE = "engine", "cache", "message"  # In the scratch folder.


def build_engine(trt: ModuleType, job: Job, scratch: Path, block_name: str = "") -> None:
    """The whole part; or only the block of this name, which is then also run."""
    if block_name:
        one = block.cut(job, block_name)
        _compile(trt, dataclasses.replace(job, profiles=one.profiles), one.model, scratch)
        error = block_check.verify(trt, scratch / ENGINE, one, job.paths.onnx)
        count = len(one.model.graph.node)
        print(f"Its {count} plugin layers match the kernels outside TensorRT (error {error:.4f})")
        return
    model = bound_weights.engine_model(
        job.paths.onnx, embed_weights=job.embeds_weights, adjusts=job.adjusts
    )
    _compile(trt, job, model, scratch)
    if job.plugins:
        _report_plugin_layers(trt, scratch / ENGINE, job.plugins)


def _compile(trt: ModuleType, job: Job, model: onnx.ModelProto, scratch: Path) -> None:
    parsed = parse(trt, model, job.paths.onnx)
    builder, config = parsed.builder, parsed.config
    config.profiling_verbosity = trt.ProfilingVerbosity.DETAILED  # For the layers' types.
    config.progress_monitor = callbacks.progress_monitor(trt)
    if any(shapes.tuned for shapes in job.profiles) and not runs_at_many_sizes(model.graph):
        # No video is both the widest and the tallest, so a call gets memory for its own shapes.
        config.set_preview_feature(trt.PreviewFeature.RUNTIME_ACTIVATION_RESIZE_10_10, True)
    for shapes in job.profiles:
        profile = builder.create_optimization_profile()
        for ranges in shapes, adjustable.growth(model.graph):
            for name, largest in ranges.largest.items():
                profile.set_shape(name, ranges.smallest[name], ranges.optimum[name], largest)
        if config.add_optimization_profile(profile) < 0:
            raise Error(f"TensorRT refused the shapes of {shapes.label}; its messages are above.")
    cache = _attach_timing_cache(config, job.timing_cache)

    with (scratch / ENGINE).open("wb") as file:
        failures: list[OSError] = []
        writer = callbacks.file_writer(trt, file, failures)
        built = builder.build_serialized_network_to_stream(parsed.network, config, writer)
    if failures:
        raise failures[0]
    if not built:
        raise Error("TensorRT's builder refused the graph; its messages are above.")
    (scratch / f"{CACHE}.partial").write_bytes(cache.serialize())
    (scratch / f"{CACHE}.partial").replace(scratch / CACHE)


def _attach_timing_cache(config: Any, path: Path) -> Any:
    if path.exists():
        cache = config.create_timing_cache(path.read_bytes())
        if cache is not None and config.set_timing_cache(cache, False):
            return cache
        print(f"{path.name} is damaged, or from another GPU or TensorRT; starting anew", flush=True)
    cache = config.create_timing_cache(b"")
    config.set_timing_cache(cache, False)
    return cache


def _report_plugin_layers(trt: ModuleType, path: Path, nodes: Collection[str]) -> None:
    """The parser has made plugin layers of them all, so a report that differs fails nothing."""
    engine = plan_file.deserialise_new(trt, path)
    inspector = engine.create_engine_inspector()
    report = str(inspector.get_engine_information(trt.LayerInformationFormat.JSON))
    if missing := unlisted_plugins(report, nodes):
        print(
            f"warning: TensorRT's inspector does not list {len(missing)} of the {len(nodes)} "
            f"plugin layers by name, such as {missing[0]!r}. `python -m export verify --backend "
            "tensorrt` checks the engine's results.",
            file=sys.stderr,
        )
    else:
        print(f"All {len(nodes)} plugin nodes are plugin layers")


def _main() -> int:
    for number in signal.SIGINT, signal.SIGPIPE:  # The parent reports them and cleans up.
        signal.signal(number, signal.SIG_DFL)
    job, scratch, block_name = pickle.load(sys.stdin.buffer)  # From engines.build, through a pipe.
    try:
        build_engine(toolchain.import_tensorrt(), job, scratch, block_name)
    except (Error, OSError) as error:
        (scratch / ENGINE).unlink(missing_ok=True)  # The disk may be full.
        (scratch / MESSAGE).write_text(str(error))
        return 2
    return 0


def unlisted_plugins(report: str, node_names: Collection[str]) -> list[str]:
    """The plugin nodes that the engine inspector's report does not show as plugin layers.

    NVIDIA does not document the report, so one that cannot be understood lists nothing.
    """
    try:
        found = {name for layer in json.loads(report)["Layers"] for name in _plugin_nodes(layer)}
    except (ValueError, LookupError, TypeError):
        found = set()
    return [name for name in node_names if name not in found]


def _plugin_nodes(layer: dict[str, str]) -> list[str]:
    """A plugin is a "PluginV3" layer, or a "custom_layer" if the graph compiler took it in."""
    if "LayerType" not in layer or not re.search("plugin|custom", layer["LayerType"], re.I):
        return []
    # TensorRT adds suffixes such as " [profile 1]" and "_myl0_3" to the node's name.
    name = re.sub(r"( \[profile \d+\]|_myl\d+(_\d+)?)+$", "", layer["Name"])
    return [name, *re.findall(r"\[ONNX Layer: (.*?)\]", layer.get("Metadata", ""))]


if __name__ == "__main__":
    sys.exit(_main())
