"""Bring a graph that an earlier release wrote up to today's, in memory. Its file never changes."""

from __future__ import annotations

import onnx
from onnx import helper

from thor_trt import contracts
from thor_trt.bundle.ports import next_state

_STATEFUL_OPS = (contracts.GatedDeltaNet.__name__, contracts.GatedAttention.__name__)


def migrate(graph: onnx.GraphProto) -> None:
    _add_slots(graph)


def _add_slots(graph: onnx.GraphProto) -> None:
    """In a decoder of 0.1.0, row b of a call owned row b of each state."""
    inputs = [value.name for value in graph.input]
    if "slots" in inputs or not {"positions", "logit_rows"} <= set(inputs):
        return
    slots = helper.make_tensor_value_info("slots", onnx.TensorProto.INT32, ["batch"])
    graph.input.insert(inputs.index("positions") + 1, slots)
    states: set[str] = set()
    for node in graph.node:
        if node.domain == contracts.DOMAIN and node.op_type in _STATEFUL_OPS:
            node.input.append("slots")
            node.attribute.append(helper.make_attribute("has_slots", 1))
            states.update(name for name in node.input if next_state(name) in node.output)
    states |= set(map(next_state, states))
    for value in (*graph.input, *graph.output, *graph.value_info):
        if value.name in states:
            for size in value.type.tensor_type.shape.dim[:1]:
                size.dim_param = "slots"
