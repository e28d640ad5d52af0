import pytest
import torch

from tests.plugins.ops import harness
from tests.plugins.ops.cases import qk_norm_rope_case
from tests.support.gpu import needs_gpu


@needs_gpu
@pytest.mark.parametrize(
    ("shape", "heads"),
    [((1, 1, 1, 1), 1), ((2, 3, 3, 7), 5), ((1, 3, 1, 43), 64), ((1, 9, 30, 52), 12)],
)
def test_sizes(shape, heads):
    harness.check(qk_norm_rope_case(shape, heads, device="cuda"), "portable")


@needs_gpu
def test_other_columns_keep_their_bits():
    op, inputs = qk_norm_rope_case((2, 3, 3, 7), query_offset=520, key_offset=8, device="cuda")
    (y,) = harness.check((op, inputs), "portable")
    changed = (y != inputs[0]).flatten(0, -2).any(0).nonzero().flatten().cpu()
    assert torch.equal(changed, torch.cat((torch.arange(8, 264), torch.arange(520, 776))))


@needs_gpu
def test_graph_replay():
    cases = (qk_norm_rope_case(seed=seed, device="cuda") for seed in (0, 1))
    harness.check_replay(*cases, "portable")
