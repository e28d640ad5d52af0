"""Bring a graph that an earlier release wrote up to today's, in memory. Its file never changes."""

from __future__ import annotations

import dataclasses

import onnx
from onnx import helper

from thor_trt import contracts
from thor_trt.bundle.lora_ports import add_lora_ports
from thor_trt.bundle.ports import next_state
from thor_trt.bundle.shapes import plugin_op
from thor_trt.contracts.gated_delta_net import MAX_DRAFTS

_STATEFUL_OPS = (contracts.GatedDeltaNet.__name__, contracts.GatedAttention.__name__)


def migrate(graph: onnx.GraphProto) -> None:
    if {"positions", "logit_rows"} <= {value.name for value in graph.input}:  # A decoder.
        _add_slots(graph)
        _add_records(graph)
    add_lora_ports(graph)


def _add_slots(graph: onnx.GraphProto) -> None:
    """In a decoder of 0.1.0, row b of a call owned row b of each state."""
    inputs = [value.name for value in graph.input]
    if "slots" in inputs:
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


def _add_records(graph: onnx.GraphProto) -> None:
    """In a decoder of 0.1.0, DeltaNet could take no token back."""
    shapes = {}
    for node in graph.node:
        if node.domain != contracts.DOMAIN or node.op_type != contracts.GatedDeltaNet.__name__:
            continue
        op = plugin_op(node)
        assert isinstance(op, contracts.GatedDeltaNet)
        if op.max_drafts or len(node.input) != len(op.inputs()):  # A damaged one is refused later.
            continue
        conv_state = node.input[list(op.inputs()).index("conv_state")]
        records = f"records.{conv_state.rpartition('.')[2]}"
        node.input.append(records)
        node.output.append(next_state(records))
        node.attribute.append(helper.make_attribute("max_drafts", MAX_DRAFTS))
        sizes = dataclasses.replace(op, max_drafts=MAX_DRAFTS).state_shapes()
        for values, name in (graph.input, records), (graph.output, next_state(records)):
            shape: list[int | str] = ["slots", *sizes["records"]]
            values.append(helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, shape))
        shapes[conv_state] = shapes[next_state(conv_state)] = sizes["conv_state"]
    for value in (*graph.input, *graph.output, *graph.value_info):
        if value.name in shapes:
            for size in value.type.tensor_type.shape.dim[1:2]:
                size.dim_value = shapes[value.name][0]
