import dataclasses

import numpy as np
import pytest
import torch

import thor_trt
from tests.plugins.ops import harness
from tests.plugins.ops.cases import attention_case, ffn_case
from tests.support.gpu import needs_gpu
from thor_trt import contracts, definitions
from thor_trt.kernels import native


def call(op, inputs):
    function = getattr(
        thor_trt.ops, dict(zip(contracts.OPS, thor_trt.ops.__all__, strict=True))[type(op).__name__]
    )
    outputs = function(*inputs, **dataclasses.asdict(op))
    return list(outputs) if isinstance(outputs, tuple) else [outputs]


def test_the_cpu_runs_the_definition(example):
    pairs = zip(call(*example), definitions.run(*example), strict=True)
    assert all(harness.same_bits(*pair) for pair in pairs)


def test_meta_tensors_give_the_shapes(example):
    op, inputs = example
    described = [(y.shape, y.dtype) for y in call(op, [x.to("meta") for x in inputs])]
    assert described == [(y.shape, y.dtype) for y in definitions.run(op, inputs)]


def test_it_compiles_without_a_graph_break():
    op, inputs = ffn_case()
    ffn = thor_trt.ops.nvfp4_split_n_ffn
    compiled = torch.compile(lambda *x: 2 * ffn(*x, shards=2), fullgraph=True, backend="aot_eager")
    assert torch.equal(compiled(*inputs), 2 * definitions.run(op, inputs)[0])


def test_a_compiled_function_may_vary_an_attribute():
    x = torch.ones(1, 1, 1, 1, 256, dtype=torch.bfloat16)
    tile = thor_trt.ops.vsa64_tile
    compiled = torch.compile(lambda n: tile(x, heads=n)[0], fullgraph=True, backend="eager")
    assert [compiled(heads).shape[1] for heads in (1, 2)] == [1, 2]


@pytest.mark.parametrize("no", [False, np.int64(0)])
def test_attributes_may_be_any_kind_of_integer(no):
    x = torch.ones(8, 16, dtype=torch.bfloat16)
    assert (thor_trt.ops.fused_linear(x, x, has_bias=no) == 16).all()


@pytest.mark.parametrize(
    ("weight", "attributes", "message"),
    [
        (torch.ones(8, 16, dtype=torch.int8), {}, "weight is torch.int8"),
        (torch.ones(8, 32, dtype=torch.bfloat16), {}, r"weight \[8, 32\]"),
        (torch.ones(8, 16, dtype=torch.bfloat16), {"shards": 1.5}, "must be an integer"),
    ],
)
def test_mistakes_on_the_cpu_are_named(weight, attributes, message):
    with pytest.raises(thor_trt.Error, match=message):
        thor_trt.ops.fused_linear(torch.ones(1, 16).bfloat16(), weight, has_bias=0, **attributes)


def test_no_tokens_give_an_empty_result():
    assert call(*attention_case((1, 0, 2, 2)))[0].shape == (1, 0, 2, 2, 256)


def test_missing_tensors_are_named():
    with pytest.raises(thor_trt.Error, match="call for x, weight, bias"):
        thor_trt.ops.fused_linear(torch.ones(1, 16))


@needs_gpu
def test_a_gpu_runs_the_kernel(example):
    op, inputs = example[0], [x.cuda() for x in example[1]]
    assert harness.same_bits(call(op, inputs)[0], native.run(op, inputs)[0])


@needs_gpu
def test_tensors_on_two_devices_are_refused():
    op, inputs = ffn_case()
    with pytest.raises(thor_trt.Error, match="on one GPU"):
        call(op, [inputs[0].cuda(), *inputs[1:]])
