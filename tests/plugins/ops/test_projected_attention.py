import pytest
import torch

from tests.plugins.ops import awkward, harness
from tests.plugins.ops.cases import named, ordered, projected_attention_case
from tests.support.gpu import needs_gpu
from thor_trt.contracts import HEAD_WIDTH
from thor_trt.definitions import projected_attention as definition
from thor_trt.definitions.matmul import layer_norm
from thor_trt.formats import E4M3_MAX
from thor_trt.kernels import native

pytestmark = pytest.mark.parametrize("tactic", harness.GEMM_TACTICS)


def case(shape, heads=3, width=576, **options):
    return projected_attention_case(shape, heads, width, device="cuda", **options)


def run(op, tensors, tactic):
    return native.run(*ordered(op, tensors), harness.find_tactic(op, tactic))[0]


def query_codes(op, tensors):
    """BF16 holds E4M3 exactly, and the norm that follows ignores their scale."""
    x = layer_norm(tensors["x"], op.epsilon) * tensors["norm_weight"] + tensors["norm_bias"]
    bound = x.norm(dim=-1, keepdim=True) * tensors["query_bound"][0] + tensors["query_bound"][1]
    return definition.queries(op, tensors, "w4a4") * (E4M3_MAX / bound)


def check_stages(case, tactic):
    """With attention's result from `SparseAttention`, so that its differences are not rounded."""
    if tactic == "sm90":
        return harness.check(case, tactic)
    op, inputs = case
    found, tensors = harness.find_tactic(op, tactic), named(op, inputs)
    (y,) = harness.run_guarded(op, inputs, found)
    x = query_codes(op, tensors) if op.mode == "cross" else tensors["x"]
    attended = run(definition.inner_attention(op), tensors | {"x": x}, tactic.partition("_")[0])
    expected = definition.project_out(op, tensors, attended, found.arithmetic)
    harness.assert_close(y, expected, found.arithmetic, tensors.get("residual", tensors["x"]))


@needs_gpu
@pytest.mark.parametrize(
    "grid", [(1, 1, 1), (1, 3, 3), (1, 5, 13), (3, 1, 43), (9, 30, 52)], ids=str
)
def test_token_counts(tactic, grid):
    check_stages(case((1, *grid), kept=3), tactic)


@needs_gpu
@pytest.mark.parametrize(("tokens", "keys"), [(1, 1), (129, 9), (9, 129), (7020, 512)])
def test_cross_attention(tactic, tokens, keys):
    check_stages(case((2, tokens), context_tokens=keys), tactic)


@needs_gpu
@pytest.mark.parametrize("keys", [None, 77])
@pytest.mark.parametrize(("heads", "width"), [(1, 64), (9, 1088), (40, 5120), (64, 256)])
def test_widths_at_batch_2(tactic, heads, width, keys):
    check_stages(case((2, 3, 7, 13), heads, width, context_tokens=keys, per_frame=True), tactic)


@needs_gpu
@pytest.mark.parametrize("keys", [None, 512])
def test_the_whole_definition(tactic, keys):
    harness.check(case((2, 5, 11, 13), context_tokens=keys), tactic)


@needs_gpu
@pytest.mark.parametrize("change", awkward.CHANGES)
def test_awkward_data(tactic, change):
    op, inputs = case((1, 5, 11, 13), kept=3)
    change(*inputs[0].flatten(0, -2).chunk(3, -1))
    check_stages((op, inputs), tactic)


@needs_gpu
@pytest.mark.parametrize("size", [0, 1e-8, 1e-3, 0.3, 50, 1e6])
def test_heads_of_other_sizes(tactic, size):
    op, inputs = case((1, 3, 7, 13))
    inputs[0][..., -2 * HEAD_WIDTH : -HEAD_WIDTH] *= size
    check_stages((op, inputs), tactic)


@needs_gpu
def test_queries_as_small_as_epsilon(tactic):
    op, inputs = case((1, 300), context_tokens=77)
    for port in ("query_global_scales", "query_bias", "query_bound"):
        named(op, inputs)[port].mul_(2**-11)
    harness.check((op, inputs), tactic)


@needs_gpu
def test_calibrated_bounds_saturate(tactic):
    check_stages(case((1, 3, 7, 13), has_attended_bound=1), tactic)
    check_stages(case((1, 300), context_tokens=77, has_input_bound=1, has_attended_bound=1), tactic)


@needs_gpu
def test_a_token_does_not_depend_on_the_others(tactic):
    op, inputs = case((1, 300), context_tokens=77)
    before = run(op, named(op, inputs), tactic)
    inputs[0][0, 1:, 3], inputs[0][0, 8] = 500, torch.nan
    after = run(op, named(op, inputs), tactic)
    assert harness.same_bits(before[0, 0], after[0, 0])
    assert after[0].isnan().any(-1).nonzero().flatten().tolist() == [8]


@needs_gpu
def test_a_nan_stays_in_its_sample(tactic):
    op, inputs = case((2, 3, 7, 13))
    inputs[0][0, 0, 0, 0, -1] = torch.nan
    y = run(op, named(op, inputs), tactic)
    assert y[0].isnan().all() and y[1].isfinite().all()


@needs_gpu
def test_last_rows_past_2_to_the_31_elements(tactic):
    op, inputs = case((2, 1), 64, 64, context_tokens=9)
    inputs[0] = torch.randn(2, 140_000, 64, dtype=torch.bfloat16, device="cuda") / 16
    if tactic != "portable" and harness.is_emulated():
        pytest.skip("too large to emulate")
    y = run(op, named(op, inputs), tactic)
    inputs[0] = inputs[0][:, -300:]
    assert harness.same_bits(y[:, -300:], run(op, named(op, inputs), tactic))


@needs_gpu
def test_graph_replay_with_another_sparsity(tactic):
    # Against the whole definition, NVFP4 magnifies each key that rounds the other way, and about
    # one seed in six has too many such rows. Seed 4 is one, so it is checked stage by stage.
    shape = 1, 5, 11, 13
    harness.check_replay(case(shape, seed=2, kept=2), case(shape, seed=7, kept=4), tactic)
    check_stages(case(shape, seed=4, kept=4), tactic)
