"""The library's comparison, on outputs that the definitions compute from its samples."""

import functools
import typing

import pytest
import torch

from thor_trt import Error, contracts, definitions
from thor_trt.kernels.node import CheckedNode, HostTensor

pytestmark = pytest.mark.usefixtures("fake_thor")


def inputs_of(node):
    return [
        torch.frombuffer(x.data, dtype=getattr(torch, x.dtype)).view(x.shape) for x in node.sample()
    ]


def on_host(outputs):
    return [
        HostTensor("", x.shape, bytearray(x.contiguous().view(torch.uint8).numpy().tobytes()))
        for x in outputs
    ]


@pytest.mark.parametrize("kind", contracts.OPS.values(), ids=contracts.OPS)
def test_every_case_is_valid_and_passes_in_each_tactics_arithmetic(kind):
    for op in CheckedNode(kind()).cases():
        node = CheckedNode(op)
        inputs, portable = inputs_of(node), node.tactics[-1]
        expected = definitions.run(op, inputs, portable.arithmetic)
        assert expected[0].float().std() > 0.05, "the output could not show a fault"
        for arithmetic, tactic in {x.arithmetic: x for x in node.tactics}.items():
            same = arithmetic == portable.arithmetic
            actual = expected if same else definitions.run(op, inputs, arithmetic)
            assert node.compare(tactic, on_host(actual), on_host(expected)) < 0.2


@pytest.mark.parametrize("kind", contracts.OPS.values(), ids=contracts.OPS)
def test_the_cases_have_every_choice_of_every_attribute(kind):
    cases = CheckedNode(kind()).cases()
    for name, hint in typing.get_type_hints(kind).items():
        assert {getattr(op, name) for op in cases} >= set(typing.get_args(hint)), name


@functools.cache
def outputs(kind, tactic_name):
    """Of the op's first case: a way to compare, the tactic's output, and its residual."""
    node = CheckedNode(CheckedNode(kind()).cases()[0])
    tactic = next(x for x in node.tactics if x.name == tactic_name)
    inputs = inputs_of(node)
    (y,), expected = (
        definitions.run(node.op, inputs, x.arithmetic) for x in (tactic, node.tactics[-1])
    )
    adds_x = kind in (contracts.FusedMoe, contracts.Nvfp4SplitNFfn)
    residual = inputs[0].float().flatten(0, -2) if adds_x else 0
    if kind is contracts.ProjectedAttention:
        residual = inputs[1].float().flatten(0, -2)

    def compare(update):
        return node.compare(tactic, on_host([(update + residual).bfloat16()]), on_host(expected))

    return compare, y.float().flatten(0, -2) - residual


FAULTS = {
    "5% too large": lambda y: y.mul_(1.05),
    "5% too small": lambda y: y.mul_(0.95),
    "no last row": lambda y: y[-1].zero_(),
    "no last column": lambda y: y[:, -1].zero_(),
    "no last tile": lambda y: y[-(len(y) % 128) :, -24:].zero_(),
    "a tile 10% too large": lambda y: y[128:256, 128:256].mul_(1.1),
    "swapped rows": lambda y: y[:2].copy_(y[:2].flip(0)),
    "one NaN": lambda y: y[77, 77].fill_(torch.nan),
}
PAIRS = [
    (contracts.FusedLinear, "sm110"),
    (contracts.Nvfp4SplitNFfn, "sm90"),
    (contracts.SparseAttention, "sm110"),
    (contracts.ProjectedAttention, "sm110"),
    (contracts.FusedMoe, "sm110"),
]


@pytest.mark.parametrize("pair", PAIRS, ids=lambda pair: pair[0].__name__)
@pytest.mark.parametrize("fault", FAULTS.values(), ids=FAULTS)
def test_faults_fail(pair, fault):
    compare, y = outputs(*pair)
    fault(y := y.clone())
    with pytest.raises(Error, match=r"off by|scaled by|not finite"):
        compare(y)


@pytest.mark.parametrize(
    ("kind", "noise"), [(contracts.Nvfp4SplitNFfn, 0.03), (contracts.SparseAttention, 0.03)]
)
def test_differences_of_rounding_pass(kind, noise):
    compare, y = outputs(kind, "sm110")
    random = torch.randn(y.shape, generator=torch.Generator().manual_seed(0))
    sizes = y.square().mean(1, keepdim=True).sqrt()
    assert compare(y + noise * sizes * random) == pytest.approx(noise, rel=0.1)
