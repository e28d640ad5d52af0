"""The definitions against PyTorch's own operators, and what each arithmetic costs."""

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

from tests.plugins.ops import trained_heads
from tests.plugins.ops.cases import (
    attention_case,
    ffn_case,
    linear_case,
    named,
    projected_attention_case,
    run_as_separate_ops,
)
from thor_trt import definitions
from thor_trt.contracts import QUERY_BLOCK, SparseAttention, kept_blocks
from thor_trt.definitions import sparse_attention as attention
from thor_trt.definitions.attention_operands import hadamard
from thor_trt.definitions.block_attention import references, select_blocks


def distance(a, b):
    return float((a.float() - b.float()).norm() / b.float().norm())


def added_error(case, arithmetic):
    return distance(definitions.run(*case, arithmetic)[0], definitions.run(*case, "exact")[0])


@pytest.mark.parametrize("size", [0.01, 1, 100])
@pytest.mark.parametrize(
    ("weight_format", "arithmetic", "error"),
    [("nvfp4", "w4a4", 0.095), ("nvfp4", "w4a8", 0.030), ("fp8", "w8a8", 0.026)],
)
def test_a_layers_error_does_not_depend_on_its_inputs_size(weight_format, arithmetic, error, size):
    op, inputs = linear_case((1, 64), weight_format=weight_format, has_bias=0)
    inputs[0] = (inputs[0] - 0.25) * size
    assert added_error((op, inputs), arithmetic) == pytest.approx(error, rel=0.1)


def test_a_token_does_not_depend_on_the_others():
    op, inputs = ffn_case((1, 8))
    (before,) = definitions.run(op, inputs)
    inputs[0][0, 1:, 3] = 500
    assert torch.equal(definitions.run(op, inputs)[0][0, 0], before[0, 0])


@pytest.mark.parametrize(("kept", "query_block"), [(0, 128), (1, 128), (3, 128), (3, 256)])
def test_attention_equals_pytorchs_under_the_same_mask(kept, query_block):
    op, inputs = attention_case((2, 5, 11, 13), kept=kept, output_blocks=1, query_block=query_block)
    y, blocks = definitions.run(op, inputs, "exact")
    q, k, v = attention.project(op, named(op, inputs))
    token = torch.arange(q.shape[2])
    mask = (blocks[:, :, token // query_block, None, :] == (token // 128).unsqueeze(-1)).any(-1)
    assert mask.all() == (kept == 0)
    expected = scaled_dot_product_attention(q, k, v, mask).transpose(1, 2).reshape(y.shape)
    assert distance(y, expected) < 0.003


def test_selection_follows_the_block_means():
    q, k = torch.zeros(1, 1, 300, 128), torch.zeros(1, 1, 300, 128)
    q[..., :256, 0], q[..., 256:, 0] = 1, -1
    k[..., :128, 0], k[..., 256:, 0] = 1, 2  # The short last block has the smaller sum.
    blocks = select_blocks(attention.block_scores(q, k, 256), 1)
    assert blocks[0, 0].tolist() == [[2, -1, -1], [1, -1, -1]]


@pytest.mark.parametrize("change", ["none", "small values", "offset keys"])
def test_fp8_attention_keeps_its_accuracy(change):
    op, inputs = attention_case((1, 300), context_tokens=200)
    k, v = inputs[1].chunk(2, -1)
    if change == "small values":
        v /= 1000
    elif change == "offset keys":
        k += 10 * k[:, :1].clone()
        named(op, inputs)["key_gain"].mul_(10)
    assert added_error((op, inputs), "fp8") < 0.045


@pytest.mark.parametrize(("trait", "limit"), trained_heads.ERROR_LIMITS.items())
def test_fp8_attention_is_accurate_on_trained_heads(trait, limit):
    case = trained_heads.trained_case(trait, (1, 30, 52), 4)
    assert trained_heads.error_from_fp32(case, definitions.run(*case)[0]) < limit


def test_the_rotation_is_a_hadamard_matrix():
    matrix = hadamard()
    assert (matrix.abs() == 1).all() and torch.equal(matrix @ matrix.T, 128 * torch.eye(128))


def test_a_reference_follows_the_maximum_only_where_a_weight_would_saturate():
    maxima = torch.tensor([1, 1.5, 0, 1.6, 2.1, 9, 3]).unsqueeze(-1)
    assert references(maxima).flatten().tolist() == pytest.approx([1, 1, 1, 1.6, 1.6, 9, 9])


@pytest.mark.parametrize(("query_block", "least", "most"), [(QUERY_BLOCK, 0.8, 1), (256, 0, 0.6)])
def test_small_query_blocks_can_follow_one_place_through_the_frames(query_block, least, most):
    grid = (21, 30, 52)
    kept = kept_blocks(21 * 30 * 52, 0.9)
    op, inputs = trained_heads.following_case(grid, kept, query_block=query_block)
    blocks = select_blocks(attention.selection_scores(op, named(op, inputs)), kept)
    assert least < trained_heads.share_of_own_place(blocks, grid, query_block) < most


def as_separate_ops(op, tensors, arithmetic):
    def run(step, inputs):
        rounds_in_fp8 = isinstance(step, SparseAttention) and arithmetic != "exact"
        return definitions.run(step, inputs, "fp8" if rounds_in_fp8 else arithmetic)

    return run_as_separate_ops(op, tensors, run)


@pytest.mark.parametrize("size", [0.01, 1, 100])
@pytest.mark.parametrize("keys", [None, 200])
def test_projected_attention_is_as_accurate_as_the_separate_ops(keys, size):
    op, inputs = case = projected_attention_case((1, 3, 9, 11), context_tokens=keys)
    tensors = named(op, inputs)
    tensors["context" if keys else "x"][..., -256:] *= size
    tensors["out_global_scales"] /= size
    for arithmetic in "exact", "w4a8":
        (y,) = definitions.run(*case, arithmetic)
        assert torch.equal(y, as_separate_ops(op, tensors, arithmetic))
    exact, separate = (as_separate_ops(op, tensors, name) for name in ("exact", "w4a4"))
    assert added_error(case, "w4a4") < 1.03 * distance(separate, exact)
