"""An engine's work, by our graph runner, on the memory that was bound."""

import math
from types import SimpleNamespace

import numpy as np
import torch

from thor_trt.bundle.onnx_files import has_plugins
from thor_trt.kernels import native
from thor_trt.runtime.eager.arrays import torch_type
from thor_trt.runtime.eager.backend import run_definition
from thor_trt.runtime.eager.graph_runner import GraphRunner


class Computation:
    def __init__(self, model):
        self._model, self._runners = model, {}

    def run_on_cpu(self, tensors, updated):
        _run(self._runner(updated, "cpu", run_definition), tensors, updated)

    def run_on_gpu(self, tensors, updated, memory, stream):
        # Its weights come first, so that they take no block that a captured graph has used.
        runner = self._runner(updated, "cuda", native.run)
        with torch.cuda.stream(torch.cuda.ExternalStream(stream)):
            # As on the backend `cuda`, a graph without plugins may upload as it runs.
            if torch.cuda.is_current_stream_capturing() and not has_plugins(self._model):
                return False
            _bytes_at(*memory, "cuda").fill_(0xFF)
            _run(runner, tensors, updated)
        return True

    def _runner(self, updated, device, run_plugin):
        key = frozenset(updated)
        if key not in self._runners:
            self._runners[key] = GraphRunner(self._model, {}, run_plugin, device, updated=updated)
        return self._runners[key]


def launch_on_cpu(cuda, op, shapes):
    """Stands in for `runtime.launches.Launch` on the fake CUDA runtime."""
    dtypes, count = (*op.inputs().values(), *op.outputs().values()), len(op.inputs())

    def work(addresses):
        tensors = []
        for address, shape, name in zip(addresses, shapes, dtypes, strict=True):
            dtype = getattr(torch, name)
            memory = cuda.memory(address, math.prod(shape) * dtype.itemsize)
            tensors.append(torch.from_numpy(memory).view(dtype).reshape(shape))
        run_definition(op, tensors[:count], into=dict(enumerate(tensors[count:])))

    def launch(addresses, workspace, stream):
        cuda.enqueue(stream, lambda: work(addresses))

    launch.workspace_bytes = 0
    return launch


def _run(runner, tensors, updated):
    views = {
        name: _bytes_at(address, math.prod(shape) * dtype.itemsize, runner.device)
        .view(torch_type(dtype))
        .reshape(shape)
        for name, (address, shape, dtype) in tensors.items()
    }
    for name, result in runner(views).items():
        if name not in updated:
            views[name].copy_(result)


def _bytes_at(address, size, device):
    interface = {"version": 2, "data": (address, False), "shape": (size,), "typestr": "|u1"}
    if device == "cuda":
        return torch.as_tensor(SimpleNamespace(__cuda_array_interface__=interface), device="cuda")
    return torch.from_numpy(np.asarray(SimpleNamespace(__array_interface__=interface)))
