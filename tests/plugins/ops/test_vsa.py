import itertools
import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.functional import scaled_dot_product_attention

from tests.plugins.ops import awkward, harness
from tests.plugins.ops.cases import LAYOUTS, vsa_attention_case, vsa_tile_case
from tests.support.gpu import needs_gpu
from thor_trt import contracts, definitions
from thor_trt.definitions.vsa import source_index
from thor_trt.kernels import native

GRIDS = [(1, 1, 1), (1, 1, 5), (4, 4, 4), (5, 6, 7), (3, 9, 18), (9, 30, 52)]


def tiles_by_loops(grid):
    tiles = {}
    for token, position in enumerate(itertools.product(*map(range, grid))):
        tiles.setdefault(tuple(x // 4 for x in position), []).append(token)
    return [tiles[corner] for corner in sorted(tiles)]


def operands(like, count):
    return like.float().view(len(like), -1, count, 2, 128).permute(2, 0, 3, 1, 4)


def distance(y, expected):
    return (y.flatten() - expected.transpose(1, 2).flatten()).norm() / expected.norm()


def dense_error(op, inputs, y):
    return distance(y, scaled_dot_product_attention(*operands(inputs[-2], 3)))


@given(st.tuples(*[st.integers(1, 10)] * 3))
def test_each_tile_lists_its_tokens_and_then_pads(grid):
    expected = [tile + [-1] * (64 - len(tile)) for tile in tiles_by_loops(grid)]
    assert source_index(grid).tolist() == expected


@pytest.mark.parametrize(
    ("grid", "sparsity", "kept"),
    [
        ((9, 30, 52), 0.8, 63),
        ((21, 30, 52), 0.9, 63),
        ((21, 45, 80), 0.9, 144),
        ((1, 1, 1), 0.99, 1),
    ],
)
def test_kept_tiles(grid, sparsity, kept):
    assert contracts.kept_tiles(grid, sparsity) == kept


@pytest.mark.parametrize("grid", [(5, 6, 7), (1, 1, 5)])
def test_without_sparsity_or_gate_it_is_dense_attention(grid):
    op, inputs = vsa_attention_case((2, *grid), has_gate=0, precision="bf16")
    assert dense_error(op, inputs, definitions.run(op, inputs)[0]) < 0.003


def test_both_branches_equal_a_plain_implementation():
    grid, kept = (5, 6, 7), 3
    op, inputs = vsa_attention_case((1, *grid), kept=kept, precision="bf16")
    q, k, v, gate = operands(inputs[-2], 4)
    tiles = tiles_by_loops(grid)
    tile_of = torch.empty(math.prod(grid), dtype=torch.long)
    for index, tile in enumerate(tiles):
        tile_of[tile] = index
    means = [
        torch.stack([x[:, :, t].mean(2) for t in tiles], 2).bfloat16().float() for x in (q, k, v)
    ]
    scores = means[0] @ means[1].mT
    mask = (scores >= scores.topk(kept).values[..., -1:])[:, :, tile_of][..., tile_of]
    coarse = scaled_dot_product_attention(*means)[:, :, tile_of]
    expected = scaled_dot_product_attention(q, k, v, mask) + gate * coarse
    assert distance(definitions.run(op, inputs)[0], expected) < 0.004


@needs_gpu
class TestTile:
    @pytest.mark.parametrize("layout", [None, *LAYOUTS])
    @pytest.mark.parametrize("grid", GRIDS, ids=str)
    def test_it_is_bit_exact(self, grid, layout):
        case = vsa_tile_case((2, *grid), 3, has_gate=grid[0] % 2, layout=layout, device="cuda")
        harness.check(case, "portable")

    def test_entries_out_of_range_give_zeros(self):
        op, inputs = vsa_tile_case(layout="views", device="cuda")
        index = [209, -1, 210, -2, 2**31 - 1, -(2**31), 0] * 11
        inputs[-1] = torch.tensor(index, dtype=torch.int32, device="cuda")
        for output in harness.check((op, inputs), "portable"):
            assert output[0, 0, :7].any(-1).tolist() == [True, *[False] * 5, True]

    def test_last_rows_past_2_to_the_31_elements(self):
        op, _ = vsa_tile_case((1, 1, 1, 1), 40)
        x = torch.randn(2, 21, 45, 80, 20480, dtype=torch.bfloat16, device="cuda")
        outputs = [y[1:] for y in native.run(op, [x])]
        harness.assert_matches(op, [x[1:]], outputs, "exact")

    def test_graph_replay(self):
        harness.check_replay(*(vsa_tile_case(seed=n, device="cuda") for n in (0, 1)), "portable")


def case(shape, heads=3, **options):
    return vsa_attention_case(shape, heads, output_blocks=1, device="cuda", **options)


@needs_gpu
@pytest.mark.parametrize("precision", ["fp8", "bf16"])
@pytest.mark.parametrize("tactic", harness.ATTENTION_TACTICS)
class TestAttention:
    @pytest.mark.parametrize(("sparsity", "has_gate"), [(0, 0), (0.9, 0), (0.6, 1)])
    @pytest.mark.parametrize("grid", GRIDS, ids=str)
    def test_grids(self, tactic, precision, grid, sparsity, has_gate):
        kept = contracts.kept_tiles(grid, sparsity)
        harness.check(case((1, *grid), kept=kept, has_gate=has_gate, precision=precision), tactic)

    def test_many_heads_at_batch_2(self, tactic, precision):
        harness.check(case((2, 5, 11, 13), 40, kept=5, precision=precision), tactic)

    @pytest.mark.parametrize("grid", [(5, 6, 7), (1, 1, 5)])
    def test_without_sparsity_or_gate_it_is_dense(self, tactic, precision, grid):
        op, inputs = case((2, *grid), 2, has_gate=0, precision=precision)
        y, _ = harness.check((op, inputs), tactic)
        assert dense_error(op, inputs, y) < (0.043 if precision == "fp8" else 0.003)

    @pytest.mark.parametrize("change", awkward.CHANGES)
    def test_awkward_data(self, tactic, precision, change):
        options = {"kept": 7, "has_gate": 0, "change": change, "precision": precision}
        harness.check(case((1, 5, 11, 13), **options), tactic)

    def test_tied_scores_go_to_the_earliest_tiles(self, tactic, precision):
        options = {"kept": 35, "change": lambda q, k, v: q.zero_(), "precision": precision}
        _, blocks = harness.check(case((1, 9, 16, 16), **options), tactic)
        assert (blocks[..., :35] == torch.arange(35, device="cuda")).all()

    def test_the_most_tiles(self, tactic, precision):
        harness.check(case((1, 1, 1, 4 * 3072), 1, kept=9, precision=precision), tactic)

    def test_graph_replay_with_another_sparsity(self, tactic, precision):
        cases = (case((1, 5, 11, 13), seed=n, kept=n, precision=precision) for n in (2, 5))
        harness.check_replay(*cases, tactic)
