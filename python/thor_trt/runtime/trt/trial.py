"""Run a trial graph of plugin nodes: as an engine, or node by node without TensorRT."""

from __future__ import annotations

import math
from collections.abc import Mapping
from pathlib import Path
from types import ModuleType

import numpy as np
import onnx

from thor_trt.bundle.onnx_files import ports, states
from thor_trt.bundle.ports import next_state
from thor_trt.bundle.shapes import plugin_op
from thor_trt.kernels import abi
from thor_trt.runtime.trt import plan_file
from thor_trt.runtime.trt.arrays import CudaArray, Pool
from thor_trt.runtime.trt.device import open_device
from thor_trt.runtime.trt.executor import CALLS_UNTIL_REPLAY, Executor

Arrays = Mapping[str, np.ndarray]


def run_engine(
    trt: ModuleType, path: Path, model: onnx.ModelProto, arrays: Arrays
) -> dict[str, np.ndarray]:
    """The engine at `path` was built from `model`, whose inputs are among `arrays`.

    It runs as the backend would run it, because TensorRT's documentation does not cover that:
    each state shares one buffer with its output, and the results are those of a CUDA graph.
    """
    engine = plan_file.deserialise_new(trt, path)
    pool, outputs = Pool(open_device()), ports(model.graph.output)
    inputs = {x: pool.upload(arrays[x], arrays[x].dtype, x) for x in ports(model.graph.input)}
    shapes = {name: tensor.shape for name, tensor in inputs.items()}
    executor = Executor(trt, pool.device, engine, {}, "the trial engine")
    results = {
        name: pool.empty(shape, outputs[name].dtype, name)
        for name, shape in executor.output_shapes(0, shapes, list(outputs)).items()
    }
    shared = {name: results[next_state(name)] for name in states(model.graph)}
    memory = pool.allocate(engine.device_memory_size_v2, "the trial engine's activations")
    for _ in range(CALLS_UNTIL_REPLAY):
        for result in results.values():
            pool.device.clear(result.address, result.size_bytes)
        for name, state in shared.items():
            pool.device.copy(state.address, inputs[name].address, state.size_bytes)
        executor.run(0, shapes, inputs | shared | results, memory)
    return {name: result.numpy() for name, result in results.items()}


def run_nodes(model: onnx.ModelProto, arrays: Arrays) -> dict[str, np.ndarray]:
    """Each on its best tactic. `arrays` has the inputs and the weights."""
    pool = Pool(open_device())
    tensors = {name: pool.upload(array, array.dtype, name) for name, array in arrays.items()}
    for plugin in model.graph.node:
        node = abi.Node(plugin_op(plugin))
        tactic, inputs = node.best_tactic(), [_view(tensors[name]) for name in plugin.input]
        for name, (dtype, shape) in zip(plugin.output, node.outputs(inputs), strict=True):
            tensors[name] = pool.empty(shape, np.dtype(dtype), name)
        outputs = [_view(tensors[name]) for name in plugin.output]
        memory = pool.allocate(node.workspace_bytes(tactic, inputs), "a plugin's workspace")
        node.launch(tactic, inputs, outputs, memory.address, memory.size, pool.device.stream)
    return {value.name: tensors[value.name].numpy() for value in model.graph.output}


def _view(array: CudaArray) -> abi.View:
    strides = [math.prod(array.shape[axis + 1 :]) for axis in range(len(array.shape))]
    return abi.view(array.address, array.dtype.name, array.shape, strides)
