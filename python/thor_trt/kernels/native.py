"""Runs the kernels on torch tensors."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from thor_trt.contracts import Op
from thor_trt.errors import Error
from thor_trt.kernels import abi


@functools.cache
def node(op: Op) -> abi.Node:
    return abi.Node(op)


def view(tensor: Tensor) -> abi.View:
    dtype = str(tensor.dtype).removeprefix("torch.")
    return abi.view(tensor.data_ptr(), dtype, tensor.shape, tensor.stride())


def _dense(tensor: Tensor) -> Tensor:
    if tensor.is_contiguous() and tensor.data_ptr() % abi.ALIGNMENT == 0:
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)


def tactic(op: Op) -> abi.Tactic:
    """The current GPU's best tactic. `run` takes it, or a faster one of the same arithmetic."""
    return node(op).best_tactic()


def run(
    op: Op,
    inputs: Sequence[Tensor],
    chosen: abi.Tactic | None = None,
    *,
    into: Mapping[int, Tensor] | None = None,
) -> list[Tensor]:
    """Enqueues `op` on the current stream. It can be captured in a CUDA graph.

    `into` has dense buffers for some outputs, by index: states, which are also inputs.
    """
    devices = {tensor.device for tensor in inputs}
    if len(devices) != 1 or not inputs[0].is_cuda:
        found = ", ".join(sorted(map(str, devices)))
        raise Error(
            f"{type(op).__name__} needs all its inputs on one GPU, but they are on {found}."
        )
    kernel = node(op)
    ports = zip(op.inputs(), inputs, strict=True)
    inputs = [x if name in kernel.description["strided"] else _dense(x) for name, x in ports]
    views = [view(tensor) for tensor in inputs]
    with torch.cuda.device(inputs[0].device):
        outputs = [
            into[index]
            if into and index in into
            else torch.empty(shape, dtype=getattr(torch, dtype), device="cuda")
            for index, (dtype, shape) in enumerate(kernel.outputs(views))
        ]
        if into and not chosen:  # Timing the tactics would advance the state many times.
            chosen = kernel.best_tactic()
        size = kernel.workspace_bytes(chosen, views)
        workspace = torch.empty(size, dtype=torch.uint8, device="cuda")
        stream = torch.cuda.current_stream().cuda_stream
        results = [view(output) for output in outputs]
        arguments = (views, results, workspace.data_ptr(), size, stream)
        kernel.launch(chosen or kernel.fastest_tactic(*arguments), *arguments)
    return outputs
