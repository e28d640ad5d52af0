"""Add standard and plugin nodes to a graph."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import Any

import numpy as np
import onnx_graphsurgeon as gs
from onnx import TensorProto

from export.surgery.tensors import onnx_type, producer
from thor_trt import contracts

Shape = Sequence[int | str]
ONNX_TYPES: dict[contracts.DType, int] = {
    "bfloat16": TensorProto.BFLOAT16,
    "float32": TensorProto.FLOAT,
    "int8": TensorProto.INT8,
    "int32": TensorProto.INT32,
}
# The attributes by which TensorRT's parser finds a node's plugin.
PLUGIN_IDENTITY = {"plugin_version": contracts.PLUGIN_VERSION, "plugin_namespace": contracts.DOMAIN}


class Editor:
    def __init__(self, graph: gs.Graph) -> None:
        self.graph = graph
        self._names = set(graph.tensors())

    def integers(self, *values: int) -> gs.Constant:
        return gs.Constant(self._new_name("integers"), np.array(values, np.int64))

    def add(
        self,
        op: str,
        inputs: Sequence[gs.Tensor],
        dtype: int,
        shape: Shape,
        name: str = "",
        **attributes: Any,
    ) -> gs.Variable:
        output = gs.Variable(self._new_name(name or op), dtype, list(shape))
        self.graph.nodes.append(gs.Node(op, output.name, attributes, list(inputs), [output]))
        return output

    def cast(self, x: gs.Tensor, dtype: int) -> gs.Tensor:
        return x if onnx_type(x) == dtype else self.add("Cast", [x], dtype, x.shape, to=dtype)

    def plugin(
        self, name: str, op: contracts.Op, ports: Mapping[str, gs.Tensor], shape: Shape
    ) -> gs.Variable:
        """The output of a new node, which takes from `ports` what its contract lists."""
        output = gs.Variable(self._new_name(f"{name}.y"), TensorProto.BFLOAT16, list(shape))
        attributes = asdict(op) | PLUGIN_IDENTITY
        inputs = [ports[port] for port in op.inputs()]
        self.graph.nodes.append(
            gs.Node(type(op).__name__, name, attributes, inputs, [output], contracts.DOMAIN)
        )
        return output

    def substitute(self, old: gs.Variable, new: gs.Tensor) -> None:
        """`old` keeps its name and readers, and gets the values of `new`."""
        new = self.cast(new, onnx_type(old))
        old.inputs.clear()
        self.graph.nodes.append(gs.Node("Identity", self._new_name("Identity"), {}, [new], [old]))

    def bypass(self, node: gs.Node) -> None:
        """The readers of its output read its input."""
        old, new = node.outputs[0], node.inputs[0]
        for reader in list(old.outputs):
            reader.inputs = [new if tensor is old else tensor for tensor in reader.inputs]

    def _new_name(self, stem: str) -> str:
        name = stem if stem not in self._names else f"{stem}.{len(self._names)}"
        self._names.add(name)
        return name


def read_plugin(output: gs.Tensor) -> tuple[Any, dict[str, gs.Tensor]]:
    """The op and the ports of the plugin node that produces `output`."""
    node = producer(output)
    op = contracts.make_op(node.op, node.attrs)
    return op, dict(zip(op.inputs(), node.inputs, strict=True))
