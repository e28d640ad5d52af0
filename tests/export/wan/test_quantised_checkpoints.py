"""Whole quantised checkpoints, exported and held to the weights that they were made from."""

import pytest
import torch

from export.rounding import quantise
from export.wan.verify.bundle import relative_error
from tests.export import writers
from tests.export.editing import edit_tensors
from tests.export.wan.quantised import (
    FP8_ERROR,
    NVFP4_ERROR,
    assert_verifies,
    error_from_unquantised,
    export,
    initializers,
    report,
)
from tests.support.gpu import needs_gpu
from thor_trt import formats


@pytest.mark.parametrize(
    ("writer", "said", "limit"),
    [
        (writers.comfyui, "read as comfyui", NVFP4_ERROR),
        (writers.lightx2v_alpha, "read as lightx2v", NVFP4_ERROR),
        (writers.compressed_tensors, "read as compressed-tensors", NVFP4_ERROR),
        (writers.fp8_comfyui, "0 of 20 layers use", FP8_ERROR),
        (writers.fp8_per_channel, "20 in fp8 carried over", FP8_ERROR),
        (writers.fp8_blocks, "rounded a second time", FP8_ERROR),
    ],
)
def test_a_single_file_of_each_family(tmp_path, capsys, writer, said, limit):
    model = writers.single_file(tmp_path / "a.safetensors", writer, prefix="model.diffusion_model.")
    assert export(tmp_path / "out", model) == 0
    assert said in capsys.readouterr().out
    assert error_from_unquantised(tmp_path / "out") < limit


@needs_gpu
@pytest.mark.parametrize("kind", ["static scales", "a scale for each row"])
def test_a_checkpoints_own_scales_on_the_gpu(tmp_path, kind):
    def writer(weight):
        rounded = writers.fp8_unscaled(weight * 64)
        if kind == "a scale for each row":
            return rounded | {"weight_scale": torch.linspace(1, 2, len(weight))[:, None] / 96}
        matrix = quantise.quantise_nvfp4(weight)
        return {
            "weight": matrix.codes.view(torch.uint8),
            "weight_scale": matrix.block_scales.view(torch.float8_e4m3fn),
            "weight_scale_2": torch.tensor(matrix.global_scale),
            "input_scale": torch.tensor(writers.INPUT_BOUND / 2688),
        }

    model = writers.single_file(tmp_path / "a.safetensors", writer)
    assert export(tmp_path / "out", model) == 0
    assert_verifies(tmp_path / "out", model, "cuda")


def test_the_flag_overrides_the_convention(tmp_path, capsys):
    model = writers.single_file(tmp_path / "a.safetensors", writers.comfyui)
    assert export(tmp_path / "out", model, "--nvfp4-convention", "LightX2V") == 0
    assert "read as lightx2v: --nvfp4-convention says so" in capsys.readouterr().out
    assert error_from_unquantised(tmp_path / "out") > 2 * NVFP4_ERROR


def test_another_precision_decodes_first(tmp_path, capsys):
    model = writers.single_file(tmp_path / "a.safetensors", writers.lightx2v)
    assert export(tmp_path / "out", model, "--precision", "fp8", "--keep", "blocks.1") == 0
    printed = capsys.readouterr().out
    assert "10 in fp8 rounded a second time, from nvfp4; 10 in bf16 from nvfp4" in printed
    assert "0 of 20 layers use" in printed
    assert_verifies(tmp_path / "out", model)


def test_one_lost_fp8_scale(tmp_path, capsys):
    model = writers.single_file(tmp_path / "a.safetensors", writers.fp8_comfyui)
    edit_tensors(model, lambda tensors: tensors.pop("blocks.1.ffn.2.scale_weight"))
    assert export(tmp_path / "out", model) == 2
    assert "lacks the scale of blocks.1.ffn.2.weight" in capsys.readouterr().err


def test_kept_layers_and_the_error_report(tmp_path, capsys):
    tensors = dict(writers.plain())
    tensors["blocks.1.attn2.to_q.weight"] = tensors["blocks.1.attn2.to_q.weight"].clone()
    tensors["blocks.1.attn2.to_q.weight"][:, ::16] *= 8  # An outlier in every block.
    model, out = writers.single_file(tmp_path / "a.safetensors", tensors=tensors), tmp_path / "out"
    keep = ("--keep", "blocks.0.self_attn.k", "--keep", "*.ffn.net.2=FP8")
    assert export(out, model, "--precision", "nvfp4", "--scale-search", *keep) == 0
    layers = report(out)
    worst = max(layers, key=lambda name: layers[name]["error"] or 0)
    assert f"worst {worst} of transformer" in capsys.readouterr().out
    higher = {name: x["format"] for name, x in layers.items() if x["format"] != "nvfp4"}
    assert higher == {
        **{f"blocks.0.attn1.to_{x}": "bf16" for x in "qkv"},  # They share a node.
        **{f"blocks.{i}.ffn.net.2": "fp8" for i in (0, 1)},
    }
    ours, name = initializers(out), "blocks.1.attn2.to_q"
    decoded = formats.decode_nvfp4(ours[f"{name}.weight"], ours[f"{name}.block_scales"])
    error = relative_error(decoded * ours[f"{name}.global_scales"], tensors[f"{name}.weight"])
    assert layers[name]["error"] == pytest.approx(error, 1e-4)
    assert layers["blocks.1.attn1.to_q"]["error"] < 0.085  # 0.095 without the search.
    assert_verifies(out, model)
