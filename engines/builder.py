"""The child process that drives TensorRT. It writes only into a scratch folder."""

from __future__ import annotations

import dataclasses
import pickle
import signal
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

import onnx

from engines import block, block_check, callbacks, layers, toolchain
from engines.job import WORKSPACE_MIB, Job
from thor_trt.errors import Error
from thor_trt.runtime.trt import baking, installation, plan_file

ENGINE, CACHE, MESSAGE = "engine", "cache", "message"  # In the scratch folder.


def build_engine(trt: ModuleType, job: Job, scratch: Path, block_name: str = "") -> None:
    """The whole part; or only the block of this name, which is then also run."""
    logger = trt.Logger(trt.Logger.WARNING)
    if job.plugins:
        installation.load_plugins(trt)
    if block_name:
        one = block.cut(job, block_name)
        _compile(trt, logger, dataclasses.replace(job, profiles=one.profiles), one.model, scratch)
        names = [node.name for node in one.model.graph.node]
        layers.require_plugin_layers(_describe(trt, scratch / ENGINE), names)
        error = block_check.verify(trt, scratch / ENGINE, one, job.paths.onnx)
        print(
            f"Its {len(names)} plugin layers match the kernels outside TensorRT (error {error:.4f})"
        )
        return
    model = baking.engine_model(job.paths.onnx, embed_weights=job.embeds_weights)
    _compile(trt, logger, job, model, scratch)
    if job.plugins:
        layers.require_plugin_layers(_describe(trt, scratch / ENGINE), job.plugins)
        print(f"All {len(job.plugins)} plugin nodes are plugin layers")


def _compile(trt: ModuleType, logger: Any, job: Job, model: onnx.ModelProto, scratch: Path) -> None:
    try:
        builder = trt.Builder(logger)
    except TypeError as error:  # How the bindings report a constructor that failed.
        raise Error("TensorRT's builder did not start. It needs a GPU and its driver.") from error
    network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
    parser = trt.OnnxParser(network, logger)  # It owns the weights until the build ends.
    graph = model.SerializeToString()
    if not parser.parse(graph, str(job.paths.onnx)):  # The path leads it to the weights.
        first = parser.get_error(0) if parser.num_errors else "it gave no reason"
        raise Error(
            f"TensorRT {trt.__version__} cannot parse {job.paths.onnx}: {first}\n"
            "Export the model again. A --no-plugins graph needs TensorRT 10.15 or later."
        )

    config = builder.create_builder_config()
    config.set_memory_pool_limit(trt.MemoryPoolType.WORKSPACE, WORKSPACE_MIB << 20)
    config.profiling_verbosity = trt.ProfilingVerbosity.DETAILED  # For the layers' types.
    config.progress_monitor = callbacks.progress_monitor(trt)
    for shapes in job.profiles:
        profile = builder.create_optimization_profile()
        for name, largest in shapes.largest.items():
            profile.set_shape(name, shapes.smallest[name], largest, largest)
        config.add_optimization_profile(profile)
    cache = _attach_timing_cache(config, job.timing_cache)

    with (scratch / ENGINE).open("wb") as file:
        failures: list[OSError] = []
        writer = callbacks.file_writer(trt, file, failures)
        built = builder.build_serialized_network_to_stream(network, config, writer)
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


def _describe(trt: ModuleType, path: Path) -> str:
    engine = plan_file.deserialise(trt, path)
    if engine is None:
        raise Error("TensorRT cannot load the engine that it built; its messages are above.")
    inspector = engine.create_engine_inspector()
    return str(inspector.get_engine_information(trt.LayerInformationFormat.JSON))


def _main() -> int:
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # The parent reports it and cleans up.
    job, scratch, block_name = pickle.load(sys.stdin.buffer)  # From engines.build, through a pipe.
    try:
        build_engine(toolchain.import_tensorrt(), job, scratch, block_name)
    except (Error, OSError) as error:
        (scratch / ENGINE).unlink(missing_ok=True)  # The disk may be full.
        (scratch / MESSAGE).write_text(str(error))
        return 2
    return 0


if __name__ == "__main__":
    sys.exit(_main())
