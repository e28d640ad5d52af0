import pytest
import torch

from tests.plugins.ops import harness, quantiser
from tests.support.gpu import needs_gpu


@needs_gpu
@pytest.mark.parametrize(("rows", "columns"), [(1, 64), (129, 1088), (5000, 5120), (70, 24576)])
@pytest.mark.parametrize("tactic", ["portable", "sm110"])
def test_bytes_equal_the_definition_padding_included(rows, columns, tactic):
    harness.require_gpu_for(tactic)
    torch.manual_seed(0)
    block_sizes = 2 ** (-22 * torch.rand(rows, columns // 16, 1, device="cuda") ** 3)
    x = (torch.randn(rows, columns // 16, 16, device="cuda") * block_sizes).flatten(1).bfloat16()
    x[0, :16] = 0
    launch, outputs = quantiser.prepare(x, in_hardware=tactic == "sm110")
    launch()
    for actual, expected in zip(outputs, quantiser.define(x), strict=True):
        assert harness.same_bits(actual, expected)
