"""FusedLinear's small-batch path and its RMS norm."""

from dataclasses import replace

import pytest
import torch

from tests.plugins.ops import harness
from tests.plugins.ops.cases import linear_case, named
from tests.support.gpu import needs_gpu
from thor_trt import definitions
from thor_trt.contracts import GEMV_ROWS

pytestmark = pytest.mark.parametrize("weight_format", ["nvfp4", "fp8", "bf16"])


def case(shape, inputs=1024, outputs=512, **options):
    return linear_case(shape, inputs, outputs, device="cuda", **options)


def check(op, inputs, tactic="portable"):
    """As closely as BF16 allows, whatever the weights' format."""
    (y,) = harness.run_guarded(op, inputs, harness.find_tactic(op, tactic))
    residual = named(op, inputs).get("residual", 0)
    harness.assert_close(y, definitions.run(op, inputs)[0], "bf16", residual)


@needs_gpu
@pytest.mark.parametrize("tactic", harness.TACTICS)
@pytest.mark.parametrize("rows", [1, 2, 5, 8, 9, 16, 17, GEMV_ROWS])
def test_row_counts(weight_format, tactic, rows):
    check(*case((rows, 1), 2048, 12288, weight_format=weight_format, norm="rms", parts=3), tactic)


@needs_gpu
@pytest.mark.parametrize("norm", ["none", "plain", "affine", "modulated", "rms"])
@pytest.mark.parametrize("epilogue", ["none", "gelu", "residual", "gated_residual"])
def test_norms_and_epilogues(weight_format, norm, epilogue):
    options = {"weight_format": weight_format, "norm": norm, "epilogue": epilogue}
    check(*case((2, 2, 2), outputs=1024, per_frame=True, **options))


@needs_gpu
@pytest.mark.parametrize(
    ("inputs", "outputs", "norm"),
    [(64, 8, "rms"), (192, 296, "none"), (8192, 72, "rms"), (24576, 136, "none")],
)
def test_widths_with_a_scale_for_each_feature(weight_format, inputs, outputs, norm):
    inputs -= 0 if weight_format == "nvfp4" else 48
    options = {"weight_format": weight_format, "norm": norm, "parts": outputs}
    check(*case((1, GEMV_ROWS), inputs, outputs, **options))


@needs_gpu
@pytest.mark.parametrize(
    ("inputs", "outputs", "norm"),
    [
        (2048, 12288, "rms"),
        (4096, 2048, "none"),
        (2048, 64, "rms"),
        (5120, 4096, "rms"),
        (5120, 17408, "rms"),
        (17408, 5120, "none"),
        (6144, 5128, "none"),
    ],
)
def test_a_row_ignores_its_company(weight_format, inputs, outputs, norm):
    options = {"weight_format": weight_format, "norm": norm, "epilogue": "residual"}
    rows = case((GEMV_ROWS, 1), inputs, outputs, **options)
    check(*rows)
    harness.check_company(rows, "portable")


@needs_gpu
@pytest.mark.parametrize("tactic", harness.TACTICS)
@pytest.mark.parametrize("sizes", [(2048, 12288, 64), (5120, 16384, 96), (256, 136, 8)])
def test_a_side_product_is_a_layer_of_its_own(weight_format, tactic, sizes):
    options = {"weight_format": weight_format, "norm": "rms", "side_outputs": sizes[2]}
    op, (x, *weights) = case((70, 1), *sizes[:2], has_side=1, **options)
    chosen, plain = harness.find_tactic(op, tactic), replace(op, has_side=0)
    side = replace(plain, weight_format="bf16", has_bias=0)
    (expected,) = definitions.run(side, [x, weights[-1], named(op, [x, *weights])["norm_weight"]])
    firsts = []
    for rows in 1, 4, 9, 17, GEMV_ROWS, len(x):
        y, side_y = harness.run_guarded(op, [x[:rows], *weights], chosen)
        assert torch.equal(y, harness.run_guarded(plain, [x[:rows], *weights[:-1]], chosen)[0])
        harness.assert_close(side_y, expected[:rows], "bf16")
        firsts.append(side_y[0])
    assert all(torch.equal(first, firsts[0]) for first in firsts[:-1])


@needs_gpu
@pytest.mark.parametrize("tactic", harness.TACTICS)
@pytest.mark.parametrize("rows", [1, GEMV_ROWS + 1, 256])
def test_unrounded_rows_have_the_bits_of_a_small_batch(weight_format, tactic, rows):
    if weight_format == "bf16":
        pytest.skip("BF16 weights never round their inputs")
    op, (x, *weights) = case((rows, 1), 2048, 1000, weight_format=weight_format, norm="rms")
    unrounded, chosen = replace(op, rounds_inputs=0), harness.find_tactic(op, tactic)
    (y,) = harness.check((unrounded, [x, *weights]), tactic)
    few = [harness.run_guarded(op, [part, *weights], chosen)[0] for part in x.split(19)]
    assert torch.equal(y, torch.cat(few))


@needs_gpu
def test_every_code_is_widened_exactly(weight_format):
    op, inputs = case((1, 8), 64, 256, weight_format=weight_format, has_bias=0)
    tensors, codes = named(op, inputs), torch.arange(256, device="cuda").to(torch.int8)
    finite = torch.where(codes & 0x7F == 0x7F, 0, codes)
    tensors["x"][0] = torch.eye(64, device="cuda")[::9]
    if weight_format == "fp8":
        tensors["weight"][:] = finite.unsqueeze(1)
    if weight_format == "nvfp4":
        tensors["weight"][:] = codes.unsqueeze(1)
        tensors["block_scales"].view(4, 256)[:] = finite & 0x7F
    tensors.get("global_scales", torch.empty(1)).fill_(1)
    (y,) = harness.run_guarded(op, inputs, harness.find_tactic(op, "portable"))
    assert torch.equal(y, definitions.run(op, inputs)[0])


@needs_gpu
def test_awkward_rows(weight_format):
    op, inputs = case((1, 6), weight_format=weight_format, has_bias=0)
    rows = inputs[0][0]
    rows[0] = 0
    rows[1] *= 1e6
    rows[2] /= 1e12
    check(op, inputs)
    rows[4, 100] = torch.nan
    (y,) = harness.run_guarded(op, inputs, harness.find_tactic(op, "portable"))
    assert y[0].isnan().sum(1).tolist() == [0, 0, 0, 0, 512, 0]


@needs_gpu
@pytest.mark.parametrize("tactic", harness.TACTICS)
@pytest.mark.parametrize("rows", [GEMV_ROWS + 1, 2 * GEMV_ROWS, 300])
def test_the_rms_norm_before_a_gemm(weight_format, tactic, rows):
    op, inputs = case((1, rows), 1088, weight_format=weight_format, norm="rms")
    inputs[0][0, :3] += 60
    harness.check((op, inputs), tactic)


@needs_gpu
def test_graph_replay(weight_format):
    options = {"weight_format": weight_format, "norm": "rms", "epilogue": "residual"}
    harness.check_replay(*(case((2, 1), seed=seed, **options) for seed in (0, 1)), "portable")
