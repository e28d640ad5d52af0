"""Each rule matches, leaves the result as it was, and explains a region that only comes close."""

import tempfile
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import onnx_graphsurgeon as gs
import pytest
import torch
from torch.nn.functional import silu

from export.checkpoints.weights import Computed, Weights
from export.output.writer import write_part
from export.qwen import miniature
from export.qwen.config import EMBEDDING, HEAD
from export.qwen.derived import Derived, DerivedWeights, Span
from export.qwen.graph import fuse
from export.qwen.options import Options
from export.qwen.rewrites import RULES, linear, mixers, mlp
from export.qwen.rewrites.context import QwenContext
from export.qwen.shapes import tensor_shapes
from export.qwen.traced_ops import TRACED_OPS
from export.qwen.tracing import BATCH, EXPERTS, TOKENS, plain_functions, trace
from export.surgery.tensors import evaluate
from export.surgery.weights import Weight, export_plan
from tests.support import qwen_models
from thor_trt import Error, contracts, definitions
from thor_trt.runtime.eager.backend import read_model, read_weights
from thor_trt.runtime.eager.standard_ops import TORCH_TYPES

IDS = torch.tensor(qwen_models.tokens(BATCH * TOKENS), dtype=torch.int32).view(BATCH, TOKENS)


def before(rule, variant, dense="bf16"):
    """A DeltaNet layer and an attention layer, with the rules in front of `rule` applied."""
    config = replace(qwen_models.CONFIGS[variant], layers=qwen_models.CONFIGS[variant].layers[-2:])
    context = QwenContext(trace(config), config, Options("bf16", dense))
    for earlier in RULES[: RULES.index(rule)]:
        earlier.apply(context.graph, context)
    return context


def _experts(x, chosen, shares, gate_up, down):
    gate, up = torch.einsum("tc,ehc->teh", x, gate_up).chunk(2, -1)
    every = torch.einsum("teh,ech->tec", silu(gate) * up, down)
    return (every.take_along_dim(chosen[..., None], 1) * shares[..., None]).sum(1)


def _plugin(name):
    def run(*inputs, **attributes):
        op = contracts.make_op(name, attributes)
        typed = [x.to(getattr(torch, t)) for x, t in zip(inputs, op.inputs().values(), strict=True)]
        return [x.float() for x in definitions.run(op, typed, "exact")]

    return run


OPS = TRACED_OPS | {name: _plugin(name) for name in contracts.OPS}
OPS |= {
    EXPERTS: _experts,
    "Gemm": lambda a, b, transB: a @ b.T,
    "ReduceSum": lambda x, axes: x.sum(axes.tolist(), keepdim=True),
    "Softmax": lambda x: x.softmax(-1),
    "TopK": lambda x, k: x.topk(int(k)),
}


def stacked(context):
    """The miniature's weights under the traced graph's names too."""
    source = miniature.RandomWeights(tensor_shapes(config := context.config))
    traced = {x.name: x for x in context.graph.tensors().values() if isinstance(x, Weight)}
    extra = (key for key in traced if key == HEAD or key.endswith("_proj"))
    shapes = {key: tuple(traced[key].shape) for key in extra} | source.shapes

    def read(key, rows):
        key = EMBEDDING if key == HEAD and config.tied_head else key
        return qwen_models.stacked(source, key, config)[rows]

    return Weights({key: Computed(x, partial(read, key)) for key, x in shapes.items()})


def logits(context):
    plan = export_plan(context.graph)
    weights = DerivedWeights(stacked(context), context.derived, plan.recipes)
    weights.shapes = {key: weights.shapes[key] for recipe in plan.recipes for key in recipe.keys}
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, write_part(Path(folder), "x", plan, weights, lambda _: None)["onnx"])
        given = {k: x.float() for k, x in read_weights(read_model(path), path, "cpu").items()}
    for x in context.graph.inputs:
        sizes = [
            {"batch": BATCH, "slots": BATCH, "capacity": TOKENS}.get(size, size) for size in x.shape
        ]
        given[x.name] = torch.zeros(sizes, dtype=TORCH_TYPES.get(x.dtype))
    given |= {
        "slots": torch.arange(BATCH, dtype=torch.int32),
        "input_ids": IDS,
        "lengths": torch.full((BATCH,), TOKENS),
    }
    return evaluate(context.graph.outputs[0], given, OPS)


def test_the_traced_graph_is_the_model_of_transformers():
    config = qwen_models.CONFIGS["dense"]
    upstream = qwen_models.upstream("dense")
    upstream.get_parameter(EMBEDDING).data *= 16
    with torch.no_grad(), plain_functions(upstream):
        expected = upstream(IDS.long(), use_cache=False).logits
    context = QwenContext(trace(config), config, Options("bf16", "bf16"))
    assert qwen_models.row_errors(logits(context), expected).max() < 1e-4


@pytest.mark.parametrize(
    ("rule", "variant", "dense", "count", "plugin"),
    [
        (mixers.DELTA_NET, "next", "bf16", 1, "GatedDeltaNet"),
        (mixers.DELTA_NET, "dense", "bf16", 1, "GatedDeltaNet"),
        (mixers.ATTENTION, "next", "bf16", 1, "GatedAttention"),
        (mlp.MOE, "next", "bf16", 2, "FusedMoe"),
        (mlp.GATED_MLP, "dense", "bf16", 2, "FusedLinear"),
        (mlp.GATED_MLP, "dense", "fp8", 2, "Fp8DualGemm"),
        (mlp.GATED_MLP, "dense", "nvfp4", 2, "Fp8DualGemm"),
        (linear.RESIDUAL, "dense", "bf16", 4, "FusedLinear"),
        (linear.HEAD, "dense", "bf16", 1, "FusedLinear"),
    ],
    ids=lambda value: getattr(value, "name", None),
)
def test_a_rule_matches_and_keeps_the_result(rule, variant, dense, count, plugin):
    context = before(rule, variant, dense)
    expected = logits(context)
    present = sum(node.op == plugin for node in context.graph.nodes)
    assert rule.apply(context.graph, context).count == count
    assert sum(node.op == plugin for node in context.graph.nodes) >= present + count
    limit = {"bf16": 0.015, "fp8": 0.05, "nvfp4": 0.15}[dense]
    assert qwen_models.row_errors(logits(context), expected).median() < limit


def first(context, op, index=0):
    return [node for node in context.graph.nodes if node.op == op][index]


def set_attribute(op, **attributes):
    return lambda context: first(context, op).attrs.update(attributes)


def rename(op, new):
    return lambda context: setattr(first(context, op), "op", new)


def configure(**sizes):
    return lambda context: setattr(context, "config", replace(context.config, **sizes))


def cube(context):
    first(context, "Pow").inputs[1] = gs.Constant("three", np.array(3, np.float32))


def swap_queries_and_keys(context):
    node = first(context, "DeltaRule")
    node.inputs = [node.inputs[1], node.inputs[0], *node.inputs[2:]]


def skip_the_mixer(context):
    first(context, EXPERTS).o().o().o().inputs[0] = context.graph.tensors()["stream.0"]


@pytest.mark.parametrize(
    ("rule", "variant", "change", "reason"),
    [
        (mixers.DELTA_NET, "next", set_attribute("DeltaRule", l2_norm=0), "away from the plugin's"),
        (mixers.DELTA_NET, "next", set_attribute("Conv", pads=[2, 4]), "away from the plugin's"),
        (mixers.DELTA_NET, "next", swap_queries_and_keys, "away from the plugin's"),
        (mixers.DELTA_NET, "next", rename("Softplus", "Softsign"), "cannot be compared"),
        (mixers.DELTA_NET, "next", configure(family="qwen3_5_text"), "it reads"),
        (mixers.DELTA_NET, "next", cube, "three is not"),
        (mixers.ATTENTION, "next", set_attribute("Attention", is_causal=0), "away from"),
        (mixers.ATTENTION, "next", set_attribute("Attention", scale=0.07), "away from"),
        (mixers.ATTENTION, "next", configure(rope_theta=5e6), "away from"),
        (mlp.MOE, "next", set_attribute("TopK", largest=0), "largest=0"),
        (mlp.MOE, "next", rename("Softmax", "Sigmoid"), "expected Softmax"),
        (mlp.MOE, "next", skip_the_mixer, "residual is not the norm's input"),
        (mlp.GATED_MLP, "dense", rename("Sigmoid", "Tanh"), "expected Sigmoid"),
        (linear.RESIDUAL, "dense", set_attribute("Transpose", perm=[0, 1]), "perm=[0, 1]"),
        (linear.HEAD, "dense", configure(epsilon=1e-5), "is not"),
    ],
    ids=lambda value: getattr(value, "name", None),
)
def test_a_near_miss_is_left_alone_and_explained(rule, variant, change, reason):
    context = before(rule, variant)
    change(context)
    outcome = rule.apply(context.graph, context)
    assert outcome.count < {"moe": 2, "gated_mlp": 2, "residual": 4}.get(rule.name, 1)
    assert any(reason in miss.reason for miss in outcome.near_misses)


def test_a_region_that_is_left_stops_the_export():
    context = before(RULES[0], "next")
    set_attribute("Attention", is_causal=0)(context)
    with pytest.raises(Error, match=r"attention replaced 0 regions, not 1.*\n.*away from"):
        fuse(context)


def test_a_derived_tensor_is_sliced_across_its_spans():
    source = miniature.RandomWeights({"a": (9, 4), "b": (5, 4)})
    derived = {"c": Derived((Span("a", 6, 9), Span("b", 0, 5), Span("a", 0, 2)), plus_one=True)}
    a, b = source.tensor("a"), source.tensor("b")
    expected, weights = (
        torch.cat((a[6:], b, a[:2])).float() + 1,
        DerivedWeights(source, derived, ()),
    )
    assert weights.shapes == {"c": (10, 4)}
    for start in range(10):
        for stop in range(start + 1, 12):
            assert torch.equal(weights.tensor("c", slice(start, stop)), expected[start:stop])
