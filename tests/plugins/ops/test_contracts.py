"""The contracts in C++ and Python agree, and the C++ side refuses what no kernel serves."""

import dataclasses
import itertools
import re
from typing import get_args, get_type_hints

import pytest
import torch

from tests.plugins.ops.cases import (
    attention_case,
    ffn_case,
    linear_case,
    named,
    projected_attention_case,
)
from tests.plugins.ops.examples import EXAMPLES
from thor_trt import Error, contracts, definitions
from thor_trt.contracts import FusedLinear, SparseAttention
from thor_trt.kernels import native


def views(inputs):
    return [native.view(x) for x in inputs]


def test_every_op_has_an_example():
    assert {type(make()[0]) for make in EXAMPLES.values()} == set(contracts.OPS.values())


@pytest.mark.parametrize("op_type", contracts.OPS.values(), ids=contracts.OPS)
def test_defaults_agree(host_node, op_type):
    unset = dataclasses.make_dataclass(op_type.__name__, [])()
    assert host_node(unset).description == host_node(op_type()).description
    names = re.findall(r"(\w+)=", host_node(unset).description["attributes"])
    assert names == [field.name for field in dataclasses.fields(op_type)]


@pytest.mark.parametrize("op_type", contracts.OPS.values(), ids=contracts.OPS)
def test_ports_agree_for_every_choice(host_node, op_type):
    choices = {
        name: get_args(hint) or (0, 1)
        for name, hint in get_type_hints(op_type).items()
        if get_args(hint) or name.startswith(("has_", "output_"))
    }
    combinations = list(itertools.product(*choices.values()))
    refused = 0
    for values in combinations:
        op = op_type(**dict(zip(choices, values, strict=True)))
        try:
            description = host_node(op).description
        except Error as error:
            assert "must be 0" in str(error)
            refused += 1
            continue
        assert list(description["inputs"].items()) == list(op.inputs().items())
        assert list(description["outputs"].items()) == list(op.outputs().items())
    assert refused <= len(combinations) / 4


@pytest.mark.parametrize(
    "other",
    [
        {"weight_format": "bf16"},
        {"norm": "affine"},
        {"epilogue": "residual"},
        {"has_input_bound": 1},
        {"has_lora": 1},
        {"has_side": 1},
    ],
    ids=str,
)
def test_only_a_bare_product_can_leave_its_inputs_unrounded(host_node, other):
    bare = contracts.FusedLinear("nvfp4", rounds_inputs=0)
    assert {tactic.arithmetic for tactic in host_node(bare).tactics} == {"bf16"}
    with pytest.raises(Error, match="rounds_inputs=0 takes"):
        host_node(dataclasses.replace(bare, **other))


def test_output_shapes_agree_with_each_other_and_the_definition(host_node, example):
    op, inputs = example
    shapes = op.output_shapes({name: tuple(x.shape) for name, x in named(op, inputs).items()})
    expected = list(zip(op.outputs().values(), shapes, strict=True))
    assert host_node(op).outputs(views(inputs)) == expected
    found = [(str(y.dtype), y.shape) for y in definitions.run(op, inputs)]
    assert found == [(f"torch.{dtype}", shape) for dtype, shape in expected]


def test_every_tactics_arithmetic_has_a_definition(host_node, example):
    for tactic in host_node(example[0]).tactics:
        assert definitions.run(*example, tactic.arithmetic)[0].isfinite().all()


def test_any_input_of_another_type_is_refused_by_name(host_node, example):
    op, inputs = example
    for name, x in named(op, inputs).items():
        wrong = x.to(torch.int32 if x.dtype == torch.float32 else torch.float32)
        with pytest.raises(Error, match=f"{type(op).__name__}: {name} is .*; it must be"):
            host_node(op).outputs(views((named(op, inputs) | {name: wrong}).values()))


@pytest.mark.parametrize(
    ("case", "changes", "message"),
    [
        (linear_case(), {"x": (1, 9, 248), "weight": (256, 248)}, "multiple of 16"),
        (linear_case(), {"weight": (252, 256)}, "multiple of 8"),
        (linear_case(), {"bias": (255,)}, r"bias is \[255\]; it must be \[256\]"),
        (linear_case(weight_format="fp8"), {"global_scales": (3,)}, "global_scales"),
        (linear_case(weight_format="nvfp4"), {"block_scales": (128, 16)}, "block_scales"),
        (linear_case(norm="modulated"), {"modulation": (1, 4, 6, 256)}, "1 or 33"),
        (linear_case(norm="modulated", scale_row=6), {}, "scale_row is 6"),
        (linear_case(epilogue="residual"), {"residual": (1, 8, 256)}, "residual"),
        (ffn_case(), {"down_weight": (256, 128)}, "down_weight"),
        (attention_case(), {"x": (1, 30, 768)}, "frames, height, width"),
        (attention_case(), {"x": (1, 2, 3, 5, 760)}, "too few"),
        (attention_case(context_tokens=3), {"context": (1, 0, 512)}, "at least 1 token"),
        (projected_attention_case(), {"x": (1, 2, 3, 5, 776)}, "must have 768 features"),
        (projected_attention_case(), {"residual": (1, 2, 3, 5, 256)}, "residual"),
        (projected_attention_case(context_tokens=3), {"x": (192,)}, "batch, token and feature"),
        (projected_attention_case(context_tokens=3), {"x": (1, 9, 128)}, "x has 128"),
        (projected_attention_case(context_tokens=3), {"context": (1, 3, 768)}, "512 features"),
    ],
)
def test_unsupported_shapes_are_refused_with_the_reason(host_node, case, changes, message):
    tensors = named(*case)
    for name, shape in changes.items():
        tensors[name] = torch.empty(shape, dtype=tensors[name].dtype, device="meta")
    with pytest.raises(Error, match=message):
        host_node(case[0]).outputs(views(tensors.values()))


@pytest.mark.parametrize(
    ("op", "message"),
    [
        (FusedLinear(norm="batch"), "use one of none, plain"),
        (FusedLinear(epsilon=float("nan")), "finite"),
        (FusedLinear(shards=2**31), "must be an integer"),
        (SparseAttention(heads=65), "1 to 64"),
        (SparseAttention(query_block=64), "128 or 256"),
    ],
)
def test_bad_attributes_are_refused(host_node, op, message):
    with pytest.raises(Error, match=message):
        host_node(op)


def test_launch_checks_strides_alignment_and_workspace(host_node):
    op, inputs = linear_case(weight_format="fp8")
    node, y = host_node(op), torch.ones(1, 33, 256, dtype=torch.bfloat16)
    tactic = node.best_tactic()
    size = node.workspace_bytes(tactic, views(inputs))
    workspace = torch.empty(size, dtype=torch.uint8)

    def launch(x, granted=size):
        node.launch(tactic, views([x, *inputs[1:]]), views([y]), workspace.data_ptr(), granted, 0)

    with pytest.raises(Error, match="contiguous"):
        launch(inputs[0].mT.contiguous().mT)
    with pytest.raises(Error, match="x must be aligned to 16"):
        launch(inputs[0].new_empty(inputs[0].numel() + 1)[1:].view_as(inputs[0]))
    with pytest.raises(Error, match=f"workspace of {size} bytes"):
        launch(inputs[0], size - 1)
    assert y.all()
    launch(inputs[0])
    assert not y.any()  # The fake GPU writes zeros.


@pytest.mark.parametrize(
    ("tokens", "sparsity", "kept"),
    [
        (512, 0.8, 1),
        (1280, 0.9, 1),
        (14040, 0.9, 10),
        (32760, 0.9, 25),
        (75600, 0.9, 59),
        (9, 0, 0),
    ],
)
def test_kept_blocks(tokens, sparsity, kept):
    assert contracts.kept_blocks(tokens, sparsity) == kept
