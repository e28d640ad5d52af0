"""FP8 in 128x128 blocks: what the second rounding costs, and the route without it."""

import pytest
import torch

from export.checkpoints.fp8_blocks import rescale_rows
from export.rounding.quantise import dequantise, quantise_fp8
from tests.export import writers
from tests.export.qwen.quantised import DELTA, export, initializers, ports, report, written_by
from tests.support.qwen_models import row_errors

CODES = (100 * torch.randn(300, 400, generator=torch.Generator().manual_seed(0))).clamp(-448, 448)
CODES = CODES.round().to(torch.float8_e4m3fn)  # Both sizes end in a part of a block.
SCALES = 1e-4 * (1 + torch.rand(3, 4, generator=torch.Generator().manual_seed(1)))


def decoded(codes, scales):
    return codes.float() * torch.kron(scales, torch.ones(128, 128))[: len(codes), : codes.shape[1]]


def rescaled(codes, scales, rows=slice(None)):
    return dequantise(rescale_rows(codes[rows].view(torch.uint8), scales, rows))


def test_scales_that_differ_by_powers_of_two_lose_nothing():
    scales = SCALES[:, :1] * torch.tensor([1, 4, 0.5, 2])
    assert torch.equal(rescaled(CODES, scales), decoded(CODES, scales))


@pytest.mark.parametrize("scale", [0.0, 1e-23, 1.0])
def test_an_empty_block_may_have_any_scale(scale):
    codes, scales = CODES[:, :256].clone(), SCALES[:, :2].clone()
    codes[:, 128:], codes[:128], scales[:, 1] = 0, 0, scale
    assert torch.equal(rescaled(codes, scales), decoded(codes, scales))


def test_rows_are_as_close_as_an_exhaustive_search_brings_them():
    exact = decoded(CODES, SCALES)
    ours = (rescaled(CODES, SCALES) - exact).square().sum(1)
    least = exact.abs().amax(1, keepdim=True) / 448
    tried = (least * 2 ** (step / 300) for step in range(300))
    errors = [(((exact / x).to(CODES.dtype).float() * x) - exact).square().sum(1) for x in tried]
    assert ours.sum() < 1.02 * torch.stack(errors).amin(0).sum()
    assert ours.sum() < 0.85 * (dequantise(quantise_fp8(exact)) - exact).square().sum()
    assert row_errors(rescaled(CODES, SCALES, slice(100, 290)), exact[100:290]).max() < 0.03


def test_dense_keep_does_not_round_to_fp8_again(tmp_path, capsys):
    stored = written_by(tmp_path / "model", writers.fp8_blocks_as_qwen, "dense")
    assert export(tmp_path / "out", tmp_path / "model", "--dense", "keep") == 0
    assert "second rounding" not in capsys.readouterr().out
    assert {layer["format"] for layer in report(tmp_path / "out").values()} == {"bf16"}
    exact = decoded(*ports(stored, f"{DELTA}.out_proj").values())
    assert torch.equal(initializers(tmp_path / "out")[f"{DELTA}.out_proj.weight"], exact.bfloat16())
