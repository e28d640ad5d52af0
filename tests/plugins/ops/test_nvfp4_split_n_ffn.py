import pytest
import torch

from tests.plugins.ops import harness
from tests.plugins.ops.cases import ffn_case, named
from tests.support.gpu import needs_gpu

pytestmark = pytest.mark.parametrize("tactic", harness.GEMM_TACTICS)


def case(shape, width=1024, hidden=2816, **options):
    return ffn_case(shape, width, hidden, device="cuda", **options)


@needs_gpu
@pytest.mark.parametrize("tokens", harness.TOKEN_COUNTS)
def test_token_counts(tactic, tokens):
    harness.check(case((1, tokens)), tactic)


@needs_gpu
def test_real_width(tactic):
    harness.check(case((1, 1000), 5120, 13824), tactic)


@needs_gpu
def test_a_timestep_per_frame_at_batch_2(tactic):
    harness.check(case((2, 3, 5, 11), 320, 1088, per_frame=True), tactic)


@needs_gpu
@pytest.mark.parametrize("gain", [0.01, 1, 100])
def test_awkward_rows(tactic, gain):
    op, inputs = case((1, 200))
    tensors = named(op, inputs)
    rows = tensors["x"][0]
    rows[0] = 0
    rows[1:20, 32:96] = 0
    rows[20:40, 7] = 500
    rows[40:60] *= 100
    rows[60:80] /= 100
    tensors["modulation"][:, :, op.scale_row] += gain - 1
    harness.check((op, inputs), tactic)


@needs_gpu
def test_calibrated_bounds_saturate(tactic):
    op, inputs = case((1, 150), has_input_bound=1)
    named(op, inputs)["hidden_bound"].copy_(torch.tensor([0, 3]))
    harness.check((op, inputs), tactic)


@needs_gpu
def test_shards_do_not_change_the_bits(tactic):
    results = [harness.check(case((1, 700), shards=n), tactic) for n in (0, 1, 2, 3, 100)]
    assert all(harness.same_bits(results[0][0], other[0]) for other in results)


@needs_gpu
def test_last_rows_past_2_to_the_31_elements(tactic):
    harness.check_last_rows(case((1, 151_200), 512, 14336), tactic)


@needs_gpu
def test_graph_replay(tactic):
    harness.check_replay(case((1, 300)), case((1, 300), seed=1), tactic)
