import pytest
import torch

from tests.plugins.ops import harness
from tests.plugins.ops.cases import linear_case, named
from tests.support.gpu import needs_gpu

pytestmark = [
    pytest.mark.parametrize("weight_format", ["nvfp4", "fp8", "bf16"]),
    pytest.mark.parametrize("tactic", harness.GEMM_TACTICS),
]


def case(shape, inputs=1024, outputs=512, **options):
    return linear_case(shape, inputs, outputs, device="cuda", **options)


@needs_gpu
@pytest.mark.parametrize("tokens", harness.TOKEN_COUNTS)
def test_token_counts(tactic, weight_format, tokens):
    options = {"weight_format": weight_format, "norm": "modulated", "parts": 3}
    harness.check(case((1, tokens), outputs=1536, **options), tactic)


@needs_gpu
@pytest.mark.parametrize("norm", ["none", "plain", "affine", "modulated"])
@pytest.mark.parametrize("epilogue", ["none", "gelu", "residual", "gated_residual"])
def test_norms_and_epilogues_at_batch_2(tactic, weight_format, norm, epilogue):
    options = {"weight_format": weight_format, "norm": norm, "epilogue": epilogue}
    harness.check(case((2, 3, 5, 11), outputs=1024, per_frame=True, **options), tactic)


@needs_gpu
def test_one_modulation_row_for_all_and_no_bias(tactic, weight_format):
    options = {"weight_format": weight_format, "norm": "modulated", "has_bias": 0}
    harness.check(case((2, 150), modulation_rows=1, **options), tactic)


@needs_gpu
@pytest.mark.parametrize(
    ("inputs", "outputs", "norm"),
    [(64, 8, "none"), (192, 264, "plain"), (8192, 72, "affine"), (24576, 136, "none")],
)
def test_widths(tactic, weight_format, inputs, outputs, norm):
    inputs -= 0 if weight_format == "nvfp4" else 48
    harness.check(case((1, 300), inputs, outputs, weight_format=weight_format, norm=norm), tactic)


@needs_gpu
@pytest.mark.parametrize("norm", ["none", "affine"])
def test_awkward_rows(tactic, weight_format, norm):
    op, inputs = case((1, 200), weight_format=weight_format, norm=norm, has_bias=0)
    rows = inputs[0][0]
    rows[0] = 0
    rows[1:20, 32:96] = 0
    rows[20:40, 7] = 500
    rows[40:60] *= 100
    rows[60:80] /= 100
    rows[80:100] += 60
    rows[100:120, 16:] /= 100_000  # Block scales become subnormal or zero.
    harness.check((op, inputs), tactic)


@needs_gpu
def test_a_scale_for_each_feature_and_a_calibrated_bound(tactic, weight_format):
    options = {"weight_format": weight_format, "has_input_bound": int(weight_format != "bf16")}
    harness.check(case((1, 150), parts=512, **options), tactic)


@needs_gpu
@pytest.mark.parametrize("rows", [9, 17])
def test_a_nan_shows_in_its_row_alone(tactic, weight_format, rows):
    op, inputs = case((1, rows), weight_format=weight_format)
    inputs[0][0, 4, 100] = torch.nan
    (y,) = harness.run_guarded(op, inputs, harness.find_tactic(op, tactic))
    assert y[0].isnan().sum(1).tolist() == [512 * (row == 4) for row in range(rows)]


@needs_gpu
def test_shards_do_not_change_the_bits(tactic, weight_format):
    results = [
        harness.check(case((1, 700), outputs=1800, weight_format=weight_format, shards=n), tactic)
        for n in (0, 1, 3, 100)
    ]
    assert all(harness.same_bits(results[0][0], other[0]) for other in results)


@needs_gpu
def test_several_tiles_for_each_of_thors_blocks(tactic, weight_format):
    options = {"weight_format": weight_format, "epilogue": "residual"}
    harness.check(case((1, 1500), 320, 1800, **options), tactic)


@needs_gpu
def test_last_rows_past_2_to_the_31_elements(tactic, weight_format):
    op, inputs = case((1, 151_200), 64, 15360, weight_format=weight_format, norm="plain")
    harness.check_last_rows((op, inputs), tactic)
    op, inputs = case((1, 1), 15360, 64, weight_format=weight_format)
    x = torch.randn(1, 151_200, 15360, dtype=torch.bfloat16, device="cuda")
    harness.check_last_rows((op, list({**named(op, inputs), "x": x}.values())), tactic)


@needs_gpu
def test_graph_replay(tactic, weight_format):
    options = {"weight_format": weight_format, "norm": "modulated", "epilogue": "gated_residual"}
    cases = [case((1, 300), outputs=1024, seed=seed, **options) for seed in (0, 1)]
    harness.check_replay(*cases, tactic)
