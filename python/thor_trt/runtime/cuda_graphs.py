"""Replay a graph runner from CUDA graphs, one for each set of input shapes."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from thor_trt.runtime.graph_runner import GraphRunner


@dataclass(frozen=True)
class _Capture:
    graph: torch.cuda.CUDAGraph
    inputs: dict[str, Tensor]
    outputs: dict[str, Tensor]


class CapturedRunner:
    """Called like its runner. The first call at a shape runs once to warm up, then captures.

    The captures share their activation memory, so calls must not overlap.
    """

    def __init__(self, runner: GraphRunner) -> None:
        self._runner = runner
        self._pool = torch.cuda.graph_pool_handle()
        self._captures: dict[tuple[torch.Size, ...], _Capture] = {}

    def __call__(self, inputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
        shapes = tuple(inputs[name].shape for name in self._runner.inputs)
        if shapes not in self._captures:
            self._captures[shapes] = self._capture(inputs)
        capture = self._captures[shapes]
        for name, buffer in capture.inputs.items():
            buffer.copy_(inputs[name])
        capture.graph.replay()
        return {name: buffer.clone() for name, buffer in capture.outputs.items()}

    def _capture(self, example: Mapping[str, Tensor]) -> _Capture:
        inputs = {
            name: example[name].to(
                self._runner.device, copy=True, memory_format=torch.contiguous_format
            )
            for name in self._runner.inputs
        }
        # cuBLAS and the kernels set themselves up on first use, which a capture forbids.
        self._runner(inputs)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, pool=self._pool):
            outputs = self._runner(inputs)
        return _Capture(graph, inputs, outputs)
