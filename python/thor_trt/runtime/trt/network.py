"""An ONNX model as a TensorRT network, ready to be built."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

import onnx

from thor_trt import contracts
from thor_trt.errors import Error
from thor_trt.runtime.trt import installation

# TensorRT's default is all of the GPU's memory, which on Thor is all of the system's.
WORKSPACE_MIB = 16 * 1024
# One run of a released model's layer is long enough to time, and a build times very many.
TIMING_ITERATIONS = 1


@dataclass(frozen=True)
class Parsed:
    builder: Any
    network: Any
    config: Any
    parser: Any  # It owns the weights until the build ends.


def parse(trt: ModuleType, model: onnx.ModelProto, path: Path) -> Parsed:
    """`path` is where the model's file lies, which leads the parser to its weights."""
    plugins = sum(node.domain == contracts.DOMAIN for node in model.graph.node)
    logger = installation.logger(trt)
    if plugins:
        installation.load_plugins(trt)
    try:
        builder = trt.Builder(logger)
    except TypeError as error:  # How the bindings report a constructor that failed.
        raise Error("TensorRT's builder did not start. It needs a GPU and its driver.") from error
    network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
    parser = trt.OnnxParser(network, logger)
    if not parser.parse(model.SerializeToString(), str(path)):
        first = parser.get_error(0) if parser.num_errors else "it gave no reason"
        raise Error(
            f"TensorRT {trt.__version__} cannot parse {path}: {first}\n"
            "Export the model again. A --no-plugins graph needs TensorRT 10.15 or later."
        )
    # The parser may prefer an op of its own that has a plugin's name, whatever the node's domain.
    kinds = [network.get_layer(index).type for index in range(network.num_layers)]
    if (found := kinds.count(trt.LayerType.PLUGIN_V3)) < plugins:
        raise Error(
            f"TensorRT {trt.__version__} made plugin layers of only {found} of the {plugins} "
            f"plugin nodes in {path}. Use JetPack's TensorRT, or `--backend cuda`."
        )

    config = builder.create_builder_config()
    config.set_memory_pool_limit(trt.MemoryPoolType.WORKSPACE, WORKSPACE_MIB << 20)
    config.avg_timing_iterations = TIMING_ITERATIONS
    if plugins:
        # Each of their kernels counts on all SMs and all of L2, and a second stream costs memory.
        config.max_aux_streams = 0
    return Parsed(builder, network, config, parser)
