"""A graph's plugin nodes, each at one size."""

from __future__ import annotations

import math

import onnx

from thor_trt.bundle.shapes import plugin_op, static_shape, tensor_types
from thor_trt.contracts import DOMAIN, Op
from thor_trt.contracts.base import Shapes

_BYTES = {"bfloat16": 2, "float32": 4, "int8": 1, "int32": 4}


class Call:
    """`kept_blocks` is the value of that input, if the op has it."""

    def __init__(self, op: Op, inputs: Shapes, kept_blocks: int = 0) -> None:
        self.op, self.kept_blocks = op, kept_blocks
        self.shapes = {**inputs, **dict(zip(op.outputs(), op.output_shapes(inputs), strict=True))}
        self.ports = op.inputs() | op.outputs()

    def bytes(self, *ports: str) -> int:
        return sum(math.prod(self.shapes[port]) * _BYTES[self.ports[port]] for port in ports)


def plugin_calls(model: onnx.ModelProto, inputs: Shapes, kept_blocks: int = 0) -> dict[str, Call]:
    """By node name, when the graph's dynamic inputs have these shapes."""
    types, calls = dict(tensor_types(model, dict(inputs))), {}
    for node in model.graph.node:
        if node.domain == DOMAIN:
            op = plugin_op(node)
            ports = zip(op.inputs(), node.input, strict=True)
            shapes = {port: static_shape(name, types[name]) for port, name in ports}
            calls[node.name] = Call(op, shapes, kept_blocks)
    return calls
