"""Wan checkpoints as ModelOpt itself quantises and writes them, recipe by recipe."""

import pytest
import torch
from diffusers import WanTransformer3DModel
from safetensors.torch import load_file

from tests.export.wan.quantised import (
    FP8_ERROR,
    NVFP4_ERROR,
    assert_verifies,
    error_from_unquantised,
    export,
    initializers,
    report,
    unquantised,
)
from tests.support import exports
from thor_trt import formats
from thor_trt.bundle.manifest import read_manifest
from thor_trt.bundle.onnx_files import node_attributes
from thor_trt.runtime.eager.backend import read_model


def by_modelopt(folder, recipe, leave_out=None, **export_options):
    import modelopt.torch.quantization as quantization
    from modelopt.torch.export import export_hf_checkpoint

    path = exports.checkpoint("ti2v") / "transformer"
    model = WanTransformer3DModel.from_pretrained(path, torch_dtype=torch.bfloat16)
    quantization.quantize(model, getattr(quantization, recipe), lambda m: m(**unquantised()[1]))
    if leave_out:
        quantization.disable_quantizer(model, leave_out)
    export_hf_checkpoint(model, export_dir=folder, **export_options)
    return folder


def test_modelopt_nvfp4_carries_over_with_its_calibration_and_its_bf16_layers(tmp_path, capsys):
    model, out = by_modelopt(tmp_path / "m", "NVFP4_DEFAULT_CFG", "blocks.0.*"), tmp_path / "out"
    assert export(out, model) == 0
    printed = capsys.readouterr().out
    assert "read as modelopt: its quantization_config names ModelOpt" in printed
    assert "10 in bf16; 10 in nvfp4 carried over" in printed and "10 of 20 layers use" in printed
    assert read_manifest(out)["options"]["precision"] == "nvfp4"

    theirs, ours = load_file(model / "diffusion_pytorch_model.safetensors"), initializers(out)

    def joined(name):
        return torch.cat([theirs[f"blocks.1.attn1.to_{x}.{name}"].view(torch.int8) for x in "qkv"])

    node = "blocks.1.attn1.to_qkv"
    assert torch.equal(ours[f"{node}.weight"], joined("weight"))
    assert torch.equal(ours[f"{node}.block_scales"], formats.swizzle_scales(joined("weight_scale")))
    assert ours[f"{node}.global_scales"][2] == theirs["blocks.1.attn1.to_v.weight_scale_2"]
    largest = {n: 2688 * theirs[f"blocks.1.{n}.input_scale"] for n in ("attn1.to_q", "ffn.net.2")}
    assert ours[f"{node}.input_bound"] == largest["attn1.to_q"]
    assert ours["blocks.1.ffn.net.0.proj.hidden_bound"].tolist() == [0, largest["ffn.net.2"]]
    assert ours["blocks.0.attn1.to_qkv.weight"].dtype == torch.bfloat16
    nodes = {
        node.name: node for node in read_model(out / "transformer.onnx", as_stored=True).graph.node
    }
    assert node_attributes(nodes["blocks.1.ffn"])["has_input_bound"] == 1
    for layer, place in ("attn1.to_out.0", -1), ("attn2.to_q", -2), ("attn2.to_out.0", -1):
        bound = ours[nodes[f"blocks.1.{layer[:5]}"].input[place]]
        assert bound == 2688 * theirs[f"blocks.1.{layer}.input_scale"]
    assert error_from_unquantised(out) < NVFP4_ERROR
    assert_verifies(out, model)


def test_modelopt_nvfp4_reworked_for_comfyui(tmp_path, capsys):
    rework = {"enable_swizzle_layout": True, "enable_layerwise_quant_metadata": True}
    model = by_modelopt(tmp_path / "m", "NVFP4_DEFAULT_CFG", "condition_embedder*", **rework)
    assert export(tmp_path / "out", model / "diffusion_pytorch_model.safetensors") == 0
    assert "read as modelopt-swizzled" in capsys.readouterr().out
    assert error_from_unquantised(tmp_path / "out") < NVFP4_ERROR


def test_modelopt_fp8(tmp_path, capsys):
    model, out = by_modelopt(tmp_path / "m", "FP8_DEFAULT_CFG"), tmp_path / "out"
    assert export(out, model) == 0
    assert "20 of 20 layers use" in capsys.readouterr().out
    assert {layer["error"] for layer in report(out).values()} == {None}
    assert error_from_unquantised(out) < FP8_ERROR


@pytest.mark.parametrize(
    ("recipe", "limit"),
    [
        ("FP8_PER_CHANNEL_PER_TOKEN_CFG", FP8_ERROR),
        ("FP8_2D_BLOCKWISE_WEIGHT_ONLY_CFG", FP8_ERROR),
        ("W4A16_NVFP4_CFG", NVFP4_ERROR),
    ],
)
def test_modelopt_recipes_without_activation_scales(tmp_path, capsys, recipe, limit):
    assert export(tmp_path / "out", by_modelopt(tmp_path / "m", recipe, "condition_embedder*")) == 0
    assert " 0 of 20 layers use" in capsys.readouterr().out
    assert {layer["format"] for layer in report(tmp_path / "out").values()} == {"fp8"}
    assert error_from_unquantised(tmp_path / "out") < limit


@pytest.mark.parametrize(
    ("recipe", "message"),
    [
        ("INT4_AWQ_CFG", "Other 4-bit formats are not supported"),
        ("MXFP4_DEFAULT_CFG", "Other 4-bit formats are not supported"),
        ("W4A8_AWQ_BETA_CFG", "where NVFP4 has E4M3"),
        ("W4A8_NVFP4_FP8_CFG", "where NVFP4 has E4M3"),  # Its blocks have 32 weights.
        ("MXFP8_DEFAULT_CFG", "output channel or 128x128 block"),
    ],
)
def test_modelopt_recipes_that_the_kernels_cannot_take(tmp_path, capsys, recipe, message):
    assert export(tmp_path / "out", by_modelopt(tmp_path / "m", recipe)) == 2
    assert message in capsys.readouterr().err


@pytest.fixture
def rounding_on_the_cpu(monkeypatch):
    """ModelOpt's searches round through CUDA kernels. All else that it does runs as it is."""
    from modelopt.torch.quantization.nn.modules import quant_conv, tensor_quantizer

    def rounded(x, largest=None):
        blocks = x.float().reshape(-1, formats.NVFP4_BLOCK)
        largest = blocks.abs().amax(1) if largest is None else largest
        scales = largest.reshape(-1, 1).clamp(min=1e-12) / formats.E2M1_MAX
        values = formats.decode_e2m1(formats.encode_e2m1(blocks / scales)) * scales
        return values.reshape(x.shape).to(x.dtype)

    def dynamic(x, *_):
        return x if x.shape[-1] % formats.NVFP4_BLOCK else rounded(x)

    monkeypatch.setattr(tensor_quantizer, "dynamic_block_quant", dynamic)
    monkeypatch.setattr(
        tensor_quantizer, "static_blockwise_fp4_fake_quant", lambda x, amax, *_: rounded(x, amax)
    )
    monkeypatch.setattr(quant_conv._QuantConv3d, "_should_use_implicit_gemm", lambda _: False)


@pytest.mark.usefixtures("rounding_on_the_cpu")
@pytest.mark.parametrize(
    "recipe",
    ["NVFP4_AWQ_CLIP_CFG", "NVFP4_FOUR_OVER_SIX_CFG", "NVFP4_W4A4_WEIGHT_MSE_FP8_SWEEP_CFG"],
)
def test_modelopt_recipes_that_search_for_scales(tmp_path, capsys, recipe):
    assert export(tmp_path / "out", by_modelopt(tmp_path / "m", recipe, "condition_embedder*")) == 0
    assert "20 in nvfp4 carried over" in capsys.readouterr().out
    assert error_from_unquantised(tmp_path / "out") < 1.2 * NVFP4_ERROR  # AWQ clips weights.


@pytest.mark.usefixtures("rounding_on_the_cpu")
@pytest.mark.parametrize(
    "recipe", ["NVFP4_AWQ_FULL_CFG", "NVFP4_SVDQUANT_DEFAULT_CFG", "INT8_SMOOTHQUANT_CFG"]
)
def test_modelopt_recipes_that_scale_activations_by_channel(tmp_path, capsys, recipe):
    assert export(tmp_path / "out", by_modelopt(tmp_path / "m", recipe)) == 0
    assert "scales the activations by channel" in capsys.readouterr().out
    assert error_from_unquantised(tmp_path / "out") < NVFP4_ERROR
