import dataclasses

import pytest
import torch

import thor_trt
from tests.gpu import needs_gpu
from tests.ops import harness
from tests.ops.cases import ffn_case
from thor_trt import contracts, definitions, native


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


def test_missing_tensors_are_named():
    with pytest.raises(thor_trt.Error, match="call for x, weight, bias"):
        thor_trt.ops.fused_linear(torch.ones(1, 16))


@needs_gpu
def test_a_gpu_runs_the_kernel(example):
    op, inputs = example[0], [x.cuda() for x in example[1]]
    harness.assert_matches(op, inputs, call(op, inputs), native.tactic(op).arithmetic)


@needs_gpu
def test_tensors_on_two_devices_are_refused():
    op, inputs = ffn_case()
    with pytest.raises(thor_trt.Error, match="on one GPU"):
        call(op, [inputs[0].cuda(), *inputs[1:]])
