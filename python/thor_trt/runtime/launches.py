"""Ops launched on their own, through the C ABI and with no graph around them. Imports no torch."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

from thor_trt.contracts import Op, Shape
from thor_trt.kernels import abi


class Launch:
    """An op at one set of shapes, its inputs' and then its outputs'. Use it from one thread."""

    def __init__(self, op: Op, shapes: Sequence[Shape]) -> None:
        dtypes = *op.inputs().values(), *op.outputs().values()
        self._views = [
            abi.view(0, dtype, shape, [math.prod(shape[x + 1 :]) for x in range(len(shape))])
            for dtype, shape in zip(dtypes, shapes, strict=True)
        ]
        count = len(op.inputs())
        self._inputs, self._outputs = self._views[:count], self._views[count:]
        self._node = _node(op)
        self._tactic = self._node.best_tactic()
        self.workspace_bytes = self._node.workspace_bytes(self._tactic, self._inputs)

    def __call__(self, addresses: Sequence[int], workspace: int, stream: int) -> None:
        for view, address in zip(self._views, addresses, strict=True):
            view.data = address
        tensors = self._inputs, self._outputs
        self._node.launch(self._tactic, *tensors, workspace, self.workspace_bytes, stream)


@functools.cache
def _node(op: Op) -> abi.Node:
    return abi.Node(op)
