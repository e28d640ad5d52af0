import pytest
import torch

from tests.plugins.ops import awkward, harness, trained_heads
from tests.plugins.ops.cases import attention_case, named
from tests.support.gpu import needs_gpu
from thor_trt import contracts
from thor_trt.definitions.sparse_attention import sparse_attention
from thor_trt.kernels import native

pytestmark = [
    pytest.mark.parametrize("precision", ["fp8", "bf16"]),
    pytest.mark.parametrize("tactic", harness.ATTENTION_TACTICS),
]

GRIDS = [(1, 1, 1), (1, 3, 3), (3, 3, 7), (1, 5, 13), (3, 1, 43)]
GRIDS += [(3, 25, 37), (11, 25, 27), (9, 30, 52)]  # Packed in 4, 2 and 1 slices, and not in 8.


def case(shape, heads=3, **options):
    options.setdefault("output_blocks", int("context_tokens" not in options))
    return attention_case(shape, heads, device="cuda", **options)


@needs_gpu
@pytest.mark.parametrize("grid", GRIDS, ids=str)
@pytest.mark.parametrize("sparsity", [0, 0.9])
def test_token_counts(tactic, precision, grid, sparsity):
    kept = contracts.kept_blocks(grid[0] * grid[1] * grid[2], sparsity)
    harness.check(case((1, *grid), kept=kept, precision=precision), tactic)


@needs_gpu
@pytest.mark.parametrize("heads", [1, 5, 40, 64])
def test_heads_at_batch_2(tactic, precision, heads):
    harness.check(case((2, 5, 11, 13), heads, kept=3, precision=precision), tactic)


@needs_gpu
@pytest.mark.parametrize(
    ("queries", "keys"), [(1, 1), (129, 9), (9, 129), (2900, 100), (14040, 512)]
)
def test_cross_attention(tactic, precision, queries, keys):
    harness.check(case((2, queries), context_tokens=keys, precision=precision), tactic)


@needs_gpu
@pytest.mark.parametrize(("key_blocks", "sparsity"), [(4, 0.8), (10, 0.9)])
def test_at_least_one_block_is_kept(tactic, precision, key_blocks, sparsity):
    kept = contracts.kept_blocks(128 * key_blocks, sparsity)
    _, blocks = harness.check(case((1, key_blocks, 8, 16), kept=kept, precision=precision), tactic)
    assert ((blocks >= 0).sum(-1) == 1).all()


@needs_gpu
@pytest.mark.parametrize("kept", [-(2**31), -1, 3, 2**31 - 1])
def test_kept_blocks_is_clamped(tactic, precision, kept):
    harness.check(case((1, 3, 9, 13), kept=kept, output_blocks=0, precision=precision), tactic)


@needs_gpu
def test_tied_scores_go_to_the_earliest_blocks(tactic, precision):
    op, inputs = case((1, 40, 8, 16), kept=35, precision=precision)
    inputs[0][..., : op.key_offset] = 0
    _, blocks = harness.check((op, inputs), tactic)
    assert (blocks[..., :35] == torch.arange(35, device="cuda")).all()


@needs_gpu
@pytest.mark.parametrize("change", awkward.CHANGES)
@pytest.mark.parametrize("kept", [0, 3])
def test_awkward_data(tactic, precision, change, kept):
    op, inputs = case((1, 5, 11, 13), kept=kept, precision=precision)
    change(*inputs[0].flatten(0, -2).chunk(3, -1))
    harness.check((op, inputs), tactic)


@needs_gpu
@pytest.mark.parametrize("trait", trained_heads.ERROR_LIMITS)
def test_trained_heads(tactic, precision, trait):
    made = trained_heads.trained_case(trait, (2, 30, 52), 8, precision=precision, device="cuda")
    (y,) = harness.check(made, tactic)
    assert trained_heads.error_from_fp32(made, y) < trained_heads.ERROR_LIMITS[trait]


@needs_gpu
@pytest.mark.parametrize("grid", [(1, 5, 13), (3, 1, 43), (5, 11, 13), (3, 30, 52)], ids=str)
def test_blocks_of_256_queries(tactic, precision, grid):
    harness.check(case((2, *grid), kept=2, query_block=256, precision=precision), tactic)


@needs_gpu
def test_a_head_that_follows_one_place_keeps_most_of_its_keys(tactic, precision):
    grid, options = (21, 30, 52), {"query_block": contracts.QUERY_BLOCK, "precision": precision}
    op, inputs = trained_heads.following_case(grid, 25, device="cuda", **options)
    _, blocks = native.run(op, inputs, harness.find_tactic(op, tactic))
    assert trained_heads.share_of_own_place(blocks, grid, op.query_block) > 0.8


@needs_gpu
@pytest.mark.parametrize("key", [1, 59, 298])  # The typical key's sample has none of these.
def test_a_nan_in_one_key_shows(tactic, precision, key):
    op, inputs = case((1, 9), context_tokens=300, precision=precision)
    inputs[1][0, key, 0] = torch.nan
    assert native.run(op, inputs, harness.find_tactic(op, tactic))[0].isnan().all()


@needs_gpu
def test_long_sums_do_not_drift(tactic, precision):
    op, inputs = case((1, 21, 30, 52), 1, precision=precision)
    awkward.values_of_one_sign(*inputs[0].chunk(3, -1))
    harness.check((op, inputs), tactic)


@needs_gpu
@pytest.mark.parametrize("grid", [(5, 20, 13), (9, 30, 52)], ids=str)
def test_a_nan_stays_in_its_sample(tactic, precision, grid):
    op, inputs = case((2, *grid), kept=2, precision=precision)
    inputs[0][0] = torch.nan
    y, _ = harness.run_guarded(op, inputs, harness.find_tactic(op, tactic))
    assert y[0].isnan().all() and y[1].isfinite().all()


@needs_gpu
def test_last_rows_past_2_to_the_31_elements(tactic, precision):
    op, inputs = case((2, 1, 1, 1), 40, kept=2, precision=precision)
    inputs[0] = torch.randn(2, 21, 45, 80, 15360, dtype=torch.bfloat16, device="cuda")
    found = harness.find_tactic(op, tactic)
    harness.skip_if_too_slow(found, inputs)
    y, blocks = native.run(op, inputs, found)
    inputs[0] = inputs[0][1:]
    expected, _ = sparse_attention(op, named(op, inputs), precision, blocks[1:])
    harness.assert_close(y[1, -1], expected[0, -1], precision)


@needs_gpu
def test_graph_replay_with_another_sparsity(tactic, precision):
    first, second = (case((1, 5, 11, 13), seed=n, kept=n, precision=precision) for n in (2, 4))
    harness.check_replay(first, second, tactic)
