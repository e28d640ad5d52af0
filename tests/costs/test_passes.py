"""A block makes few passes over memory, and all of them are in plugins."""

import math

import pytest
from onnx import helper

from tests.costs import graphs
from thor_trt.bundle.shapes import static_shape, tensor_types
from thor_trt.contracts import DOMAIN
from thor_trt.costs.report import summarise


@pytest.mark.parametrize("size", [(832, 480), (1280, 720)])
def test_an_nvfp4_block_of_a14b_moves_at_most_29_units(size):
    block = summarise(graphs.a14b(), graphs.a14b_step({"size": size, "frames": 81}))["block"]
    tokens = 21 * math.prod(size) // 16**2
    assert block["unit_bytes"] == 2 * tokens * 5120
    assert block["activation_bytes"] <= 29 * block["unit_bytes"]


def standard_nodes_on_tokens(model, inputs):
    """Among the nodes that a block's output needs and the first block's input does not."""
    types = dict(tensor_types(model, inputs))
    makers = {name: node for node in model.graph.node for name in node.output}

    def needed_for(name):
        found, left = {}, [name]
        while left:
            if (node := makers.get(left.pop())) and node.name not in found:
                found[node.name] = node
                left += node.input
        return found

    last = [name for name in makers if name.startswith("stream.")][-1]
    inside, before = needed_for(last), needed_for("stream.0")
    tokens = math.prod(static_shape("stream.0", types["stream.0"])[:-1])
    assert len(inside) > len(before) + 4

    def has_tokens(name):  # The time embedding is large too, but does not grow with the tokens.
        return math.prod(static_shape(name, types[name])) % tokens == 0

    return [
        node.name
        for node in inside.values()
        if node.name not in before
        and node.domain != DOMAIN
        and node.op_type != "Shape"  # It reads no element.
        and any(has_tokens(name) for name in (*node.input, *node.output) if name)
    ]


def prime_sized(step):
    """With a token count that divides no other size."""
    if "input_ids" in step.inputs:
        return step.inputs | {"input_ids": (1, 1009)}
    batch, channels, frames, *_ = step.inputs["hidden_states"]
    return step.inputs | {"hidden_states": (batch, channels, frames, 2 * 31, 2 * 37)}


@pytest.mark.parametrize("name", graphs.BUNDLES)
def test_no_standard_op_touches_tokens_inside_a_block(name):
    model, steps = graphs.miniature(name)
    assert standard_nodes_on_tokens(model, prime_sized(steps[-1])) == []


def test_the_scan_sees_a_copy_between_two_plugins():
    model, (step,) = graphs.miniature("nvfp4")
    nodes = model.graph.node
    index = next(i for i, node in enumerate(nodes) if node.op_type == "ProjectedAttention")
    source, nodes[index].input[0] = nodes[index].input[0], "copied"
    nodes.insert(index, helper.make_node("Identity", [source], ["copied"], "copy"))
    assert standard_nodes_on_tokens(model, prime_sized(step)) == ["copy"]
