"""The harness fails the faults that it is there to catch."""

import pytest
import torch

from tests.plugins.ops import harness
from tests.plugins.ops.cases import attention_case, ffn_case, linear_case
from thor_trt import definitions

CASES = {
    "bf16": lambda: linear_case((1, 300)),
    "w8a8": lambda: linear_case((1, 300), weight_format="fp8"),
    "w4a4": lambda: linear_case((1, 300), weight_format="nvfp4"),
    "w4a8": lambda: ffn_case((1, 300)),
    "fp8": lambda: attention_case((1, 3, 10, 10)),
}
FAULTS = {
    "last row zeroed": lambda y: y[-1].zero_(),
    "last column zeroed": lambda y: y[:, -1].zero_(),
    "5% too large": lambda y: y.mul_(1.05),
    "one NaN": lambda y: y[7, 7].fill_(torch.nan),
}


@pytest.mark.parametrize("fault", FAULTS.values(), ids=FAULTS)
@pytest.mark.parametrize("arithmetic", CASES)
def test_faults_fail(arithmetic, fault):
    case = CASES[arithmetic]()
    (y,) = definitions.run(*case, arithmetic)
    harness.assert_matches(*case, [y], arithmetic)
    fault(y.view(-1, y.shape[-1]))
    with pytest.raises(AssertionError):
        harness.assert_matches(*case, [y], arithmetic)


@pytest.mark.parametrize("arithmetic", ["w8a8", "w4a4", "w4a8", "fp8"])
def test_another_arithmetic_fails(arithmetic):
    case = CASES[arithmetic]()
    with pytest.raises(AssertionError):
        harness.assert_matches(*case, definitions.run(*case, "exact"), arithmetic)


def test_one_bad_tile_among_many_fails():
    expected = torch.randn(14040, 64, generator=torch.Generator().manual_seed(0)).bfloat16()
    actual = expected.clone()
    actual[-16:] *= 1.1
    with pytest.raises(AssertionError):
        harness.assert_close(actual, expected, "w4a4")


@pytest.mark.parametrize("blocks", [[0, 1, -1], [2, 0, -1], [0, 2, 1], [0, -1, -1], [0, 3, -1]])
def test_a_wrong_choice_of_blocks_fails(blocks):
    scores = torch.tensor([3.0, 1, 2])
    harness.assert_best_blocks(torch.tensor([0, 2, -1]), scores, 2)
    with pytest.raises(AssertionError):
        harness.assert_best_blocks(torch.tensor(blocks), scores, 2)
