"""Every rule: it matches, it keeps the result, and it refuses what only looks like its region."""

import numpy as np
import onnx_graphsurgeon as gs
import pytest
import torch
from onnx import TensorProto

from export.surgery.tensors import origin, producer, readers
from export.surgery.weights import Weight
from export.wan.rewrites import rules
from export.wan.transformer.graph import weight_formats
from export.wan.verify.bundle import relative_error
from tests.export.wan import stages

RULES = rules("fp8")
BY_NAME = {rule.name: rule for mode in ("fp8", "mxfp8", "vsa") for rule in rules(mode)}
# In a model of one block.
MATCHES = {
    "linear": 13,
    "patch_embedding": 1,
    "cross_attention": 1,
    "self_attention": 1,
    "mxfp8_attention": 1,
    "vsa_attention": 1,
    "modulated_norm": 3,
    "affine_norm": 1,
    "gelu": 2,
    "gated_residual": 2,
    "residual": 1,
    "nvfp4_ffn": 1,
    "projected_self_attention": 1,
    "projected_cross_attention": 1,
}
BF16_NOISE = 0.01
MXFP8_NOISE = 0.05  # Its packing is part of the graph, so no arithmetic leaves it out.


def prepared(name, variant="t2v"):
    precision = "nvfp4" if name.startswith(("nvfp4_", "projected_")) else "bf16"
    return stages.before(BY_NAME[name], variant, weight_formats(precision))


@pytest.mark.parametrize("variant", ["t2v", "ti2v"])
@pytest.mark.parametrize("name", BY_NAME)
def test_a_rule_matches_its_regions_and_keeps_the_result(name, variant):
    context, rule = prepared(name, variant), BY_NAME[name]
    expected = stages.run(context.graph, variant)
    assert rule.apply(context.graph, context).count == MATCHES[name]
    noise = MXFP8_NOISE if name == "mxfp8_attention" else BF16_NOISE
    assert relative_error(stages.run(context.graph, variant), expected) < noise
    assert rule.apply(context.graph, context).count == 0


def node_named(context, name):
    (node,) = [node for node in context.graph.nodes if node.name == name]
    return node


def reader_of(context, tensor_name):
    return readers(context.graph.tensors()[tensor_name])[0]


def after(context, node_name):
    return readers(node_named(context, node_name).outputs[0])[0]


def first(context, op):
    return next(node for node in context.graph.nodes if node.op == op)


def set_input(node, index, tensor):
    node.inputs[index] = tensor


def insert(context, node, index, op, **attributes):
    """Put `op` in front of an input of `node`."""
    x = node.inputs[index]
    node.inputs[index] = context.add(op, [x], x.dtype, x.shape, **attributes)


def add_reader(context, node_name):
    y = node_named(context, node_name).outputs[0]
    context.graph.outputs.append(context.add("Sin", [y], y.dtype, y.shape))


def floats(value, *shape):
    return gs.Constant("changed", np.full(shape, value, np.float32))


def with_format(context, layer, weight_format):
    others = context.format_of
    context.format_of = lambda name: weight_format if name == layer else others(name)


def swap_rope_tables(context):
    tensors = context.graph.tensors()
    cos, sin = tensors["rope.freqs_cos"], tensors["rope.freqs_sin"]
    cos.values, sin.values = sin.values, cos.values


def halve_rope_theta(context):
    from diffusers.models.transformers.transformer_wan import WanRotaryPosEmbed

    for name, table in WanRotaryPosEmbed(128, (1, 2, 2), 1024, 5000.0).named_buffers("rope"):
        context.graph.tensors()[name].values = table.numpy()


def leave_key_unrotated(context):
    swap = producer(first(context, "Attention").inputs[1])
    swap.inputs[0] = reader_of(context, "blocks.0.attn1.norm_k.weight").o().outputs[0]


def add_mask(context):
    first(context, "Attention").inputs.append(floats(0, 1, 1))


def add_gate_of_another_format(context):
    context.has_gate = True
    with_format(context, "blocks.0.to_gate_compress", "fp8")


def cross_attention(context):
    return [node for node in context.graph.nodes if node.op == "Attention"][1]


def first_norm(context):
    return reader_of(context, "stream.0")


def first_gain(context):
    """The node that adds 1 to the scale."""
    return reader_of(context, "blocks.0.scale_shift_table").o().outputs[1].outputs[0]


def take_shift_from_another_table(context):
    split = reader_of(context, "blocks.0.scale_shift_table").o()
    table = Weight("other", TensorProto.FLOAT, [1, 2, 256])
    summed = context.add("Add", [table, floats(0, 1, 2, 256)], TensorProto.FLOAT, [1, 2, 256])
    rows = [gs.Variable(f"row{i}", TensorProto.FLOAT, [1, 1, 256]) for i in range(2)]
    context.graph.nodes.append(gs.Node("Split", "other", {"axis": 1}, [summed], rows))
    split.outputs[0].outputs[0].inputs[1] = rows[0]


def take_residual_from_the_block_input(context, layer="blocks.0.ffn.net.2"):
    node_named(context, layer).inputs[-1] = origin(context.graph.tensors()["stream.0"])


TO_Q, TO_V = "blocks.0.attn1.to_q", "blocks.0.attn1.to_v"
UP, TEXT_KEY = "blocks.0.ffn.net.0.proj", "blocks.0.attn2.to_k"
SELF_OUT, CROSS_OUT = "blocks.0.attn1.to_out.0", "blocks.0.attn2.to_out.0"
SELF, CROSS, CROSS_QUERY = "blocks.0.attn1", "blocks.0.attn2", "blocks.0.attn2.to_q"

NEAR_MISSES = [
    (
        "linear",
        lambda c: reader_of(c, f"{TO_Q}.weight").attrs.update(perm=[0, 1]),
        "Transpose has perm=[0, 1]",
    ),
    (
        "linear",
        lambda c: set_input(reader_of(c, f"{TO_Q}.weight"), 0, floats(1, 256, 256)),
        "not from the checkpoint",
    ),
    (
        "linear",
        lambda c: set_input(reader_of(c, f"{TO_Q}.bias"), 1, c.graph.tensors()[f"{TO_V}.bias"]),
        "is not the bias of",
    ),
    (
        "linear",
        lambda c: (
            with_format(c, TO_Q, "nvfp4"),
            set_input(
                reader_of(c, f"{TO_Q}.weight"),
                0,
                Weight(f"{TO_Q}.weight", TensorProto.BFLOAT16, [256, 240]),
            ),
        ),
        "multiples of 64",
    ),
    ("patch_embedding", lambda c: first(c, "Conv").attrs.update(strides=[1, 1, 1]), "strides"),
    ("patch_embedding", lambda c: first(c, "Conv").attrs.update(pads=[1] * 6), "Conv has pads"),
    ("cross_attention", lambda c: cross_attention(c).attrs.update(scale=1.0), "scale=1.0"),
    ("cross_attention", lambda c: insert(c, cross_attention(c), 2, "Sin"), "found Sin"),
    ("cross_attention", lambda c: add_reader(c, TEXT_KEY), "another reader"),
    ("cross_attention", lambda c: insert(c, node_named(c, TEXT_KEY), 0, "Sin"), "different inputs"),
    ("self_attention", lambda c: first(c, "Attention").attrs.update(is_causal=1), "is_causal=1"),
    ("self_attention", add_mask, "4 inputs"),
    ("self_attention", swap_rope_tables, "3D RoPE"),
    ("self_attention", halve_rope_theta, "3D RoPE"),
    ("self_attention", leave_key_unrotated, "the key does not get"),
    ("self_attention", lambda c: after(c, TO_Q).attrs.update(epsilon=1e-3), "epsilons differ"),
    ("self_attention", lambda c: after(c, TO_Q).attrs.update(axis=1), "axis=1"),
    ("mxfp8_attention", add_mask, "4 inputs"),
    ("mxfp8_attention", halve_rope_theta, "3D RoPE"),
    ("mxfp8_attention", lambda c: add_reader(c, TO_V), "another reader"),
    ("vsa_attention", lambda c: first(c, "Attention").attrs.update(scale=1.0), "scale=1.0"),
    ("vsa_attention", leave_key_unrotated, "the key does not get"),
    ("vsa_attention", add_gate_of_another_format, "the gate and the query"),
    ("modulated_norm", lambda c: set_input(first_gain(c), 1, floats(2)), "is not 1"),
    ("modulated_norm", lambda c: set_input(first_norm(c), 1, floats(0.5, 256)), "is not 1"),
    ("modulated_norm", lambda c: first_norm(c).attrs.update(axis=1), "axis=1"),
    ("modulated_norm", take_shift_from_another_table, "different tables"),
    (
        "affine_norm",
        lambda c: reader_of(c, "blocks.0.norm2.bias").inputs.pop(),
        "has 2 inputs, not 3",
    ),
    (
        "affine_norm",
        lambda c: c.graph.tensors()["blocks.0.norm2.bias"].retype(TensorProto.BFLOAT16),
        "not FP32",
    ),
    ("gelu", lambda c: after(c, UP).attrs.update(approximate="none"), "approximate=none"),
    ("gelu", lambda c: add_reader(c, UP), "another reader"),
    ("gelu", lambda c: insert(c, after(c, UP), 0, "Cast", to=TensorProto.INT8), "found Cast"),
    ("gated_residual", lambda c: insert(c, after(c, SELF_OUT), 1, "Sigmoid"), "found Sigmoid"),
    ("gated_residual", lambda c: add_reader(c, SELF_OUT), "another reader"),
    ("residual", lambda c: set_input(after(c, CROSS_OUT), 0, floats(1, 256)), "broadcast"),
    ("residual", lambda c: insert(c, after(c, CROSS_OUT), 1, "Sin"), "found Sin"),
    ("nvfp4_ffn", take_residual_from_the_block_input, "not the FFN's input"),
    ("nvfp4_ffn", lambda c: add_reader(c, UP), "another reader"),
    ("nvfp4_ffn", lambda c: node_named(c, UP).attrs.update(epilogue="none"), "epilogue=none"),
    ("projected_self_attention", lambda c: add_reader(c, SELF), "another reader"),
    (
        "projected_self_attention",
        lambda c: node_named(c, SELF).attrs.update(precision="bf16"),
        "precision=bf16",
    ),
    ("projected_cross_attention", lambda c: add_reader(c, CROSS), "another reader"),
    ("projected_cross_attention", lambda c: add_reader(c, CROSS_QUERY), "another reader"),
    (
        "projected_cross_attention",
        lambda c: node_named(c, CROSS_QUERY).attrs.update(epsilon=1e-3),
        "epsilons differ",
    ),
    (
        "projected_cross_attention",
        lambda c: take_residual_from_the_block_input(c, CROSS_OUT),
        "not the query's input",
    ),
]


@pytest.mark.parametrize(
    ("name", "change", "reason"), NEAR_MISSES, ids=[f"{n}: {r}" for n, _, r in NEAR_MISSES]
)
def test_a_near_miss_is_left_alone_with_its_reason(name, change, reason):
    context = prepared(name)
    change(context)
    outcome = BY_NAME[name].apply(context.graph, context)
    assert outcome.count == MATCHES[name] - 1
    assert any(reason in miss.reason for miss in outcome.near_misses), outcome.near_misses


def test_every_rule_has_near_misses():
    assert {name for name, _, _ in NEAR_MISSES} == BY_NAME.keys()


@pytest.mark.parametrize(
    ("name", "layer"),
    [
        ("self_attention", TO_V),
        ("nvfp4_ffn", UP),
        ("projected_self_attention", SELF_OUT),
        ("projected_cross_attention", CROSS_QUERY),
    ],
)
def test_layers_of_different_formats_do_not_share_a_node(name, layer):
    context = stages.before(BY_NAME[name], format_of=lambda n: "fp8" if n == layer else "nvfp4")
    outcome = BY_NAME[name].apply(context.graph, context)
    assert outcome.count == 0
    assert any("format" in miss.reason for miss in outcome.near_misses)


def test_rows_and_epsilon_are_read_from_the_graph():
    context = prepared("modulated_norm")
    unchanged = stages.run(context.graph)
    first_norm(context).attrs["epsilon"] = 0.5
    split = reader_of(context, "blocks.0.scale_shift_table").o()
    split.outputs = list(reversed(split.outputs))
    expected = stages.run(context.graph)
    assert relative_error(unchanged, expected) > 10 * BF16_NOISE

    for rule in RULES[RULES.index(BY_NAME["modulated_norm"]) :]:
        rule.apply(context.graph, context)
    assert not any(node.op == "Split" for node in context.graph.nodes)
    assert relative_error(stages.run(context.graph), expected) < BF16_NOISE


def test_the_surgery_leaves_the_random_state_alone():
    context, state = prepared("self_attention"), torch.get_rng_state()
    BY_NAME["self_attention"].apply(context.graph, context)
    assert torch.equal(torch.get_rng_state(), state)
