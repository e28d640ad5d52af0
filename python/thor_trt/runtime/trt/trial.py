"""Run a trial graph of plugin nodes once: as an engine, or node by node without TensorRT."""

from __future__ import annotations

import math
from collections.abc import Mapping
from pathlib import Path
from types import ModuleType

import numpy as np
import onnx

from thor_trt import abi
from thor_trt.errors import Error
from thor_trt.runtime.onnx_files import ports
from thor_trt.runtime.shapes import plugin_op
from thor_trt.runtime.trt import plan_file
from thor_trt.runtime.trt.arrays import CudaArray, Pool
from thor_trt.runtime.trt.device import open_device
from thor_trt.runtime.trt.executor import Executor

Arrays = Mapping[str, np.ndarray]


def run_engine(
    trt: ModuleType, path: Path, model: onnx.ModelProto, arrays: Arrays
) -> dict[str, np.ndarray]:
    """The engine at `path` was built from `model`, whose inputs are among `arrays`."""
    engine = plan_file.deserialise(trt, path)
    if engine is None:
        raise Error("TensorRT cannot load the engine that it built; its messages are above.")
    pool, outputs = Pool(open_device()), ports(model.graph.output)
    tensors = {x: pool.upload(arrays[x], arrays[x].dtype, x) for x in ports(model.graph.input)}
    shapes = {name: tensor.shape for name, tensor in tensors.items()}
    executor = Executor(trt, pool.device, engine, {}, "the trial engine")
    for name, shape in executor.output_shapes(0, shapes, list(outputs)).items():
        tensors[name] = pool.empty(shape, outputs[name].dtype, name)
    memory = pool.allocate(engine.device_memory_size_v2, "the trial engine's activations")
    executor.run(0, shapes, tensors, memory)
    return {name: tensors[name].numpy() for name in outputs}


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
