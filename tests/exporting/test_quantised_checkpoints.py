"""Whole quantised checkpoints, exported and held to the weights that they were made from."""

import json

import pytest
import torch
from diffusers import WanTransformer3DModel
from safetensors.torch import load_file

import thor_trt
from export import quantise
from export.__main__ import main
from export.verify.wan import Case, random_inputs, relative_error
from export.verify.wan_upstream import run_exact
from export.wan.opening import open_source
from tests import exports
from tests.exporting import writers
from tests.exporting.editing import edit_tensors
from tests.gpu import needs_gpu
from thor_trt import formats
from thor_trt.bundle import read_manifest
from thor_trt.runtime.initializers import read_inline
from thor_trt.runtime.onnx_files import node_attributes
from thor_trt.runtime.torch_backends import read_model, read_weights

NVFP4_ERROR, FP8_ERROR = 0.25, 0.1  # Of the miniature's output. A misreading gives about 1.


def export(out, model, *options):
    return main(["wan22", "--no-build", "--out", str(out), "--model", str(model), *options])


def initializers(bundle):
    model = read_model(bundle / "transformer.onnx")
    inline = {x.name: read_inline(x) for x in model.graph.initializer if x.raw_data}
    return inline | read_weights(model, bundle / "transformer.onnx", "cpu")


def report(bundle):
    return json.loads((bundle / "quantisation.json").read_text())["parts"]["transformer"]


def unquantised():
    part = open_source(str(exports.checkpoint("ti2v"))).parts["transformer"]
    return part, random_inputs(part.config, Case((2, 4, 5), text_tokens=12, batch=1), True)


def error_from_unquantised(bundle):
    part, inputs = unquantised()
    sample = thor_trt.load(bundle, "reference")["transformer"](**inputs)["sample"]
    return relative_error(torch.from_numpy(sample), run_exact(part, inputs, "cpu"))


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


def assert_verifies(bundle, model, backend="reference"):
    assert main(["verify", str(bundle), "--model", str(model), "--backend", backend]) == 0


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
    nodes = {node.name: node for node in read_model(out / "transformer.onnx").graph.node}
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
    assert error_from_unquantised(tmp_path / "out") < limit


@pytest.mark.parametrize(
    ("recipe", "message"),
    [
        ("INT4_AWQ_CFG", "other 4-bit formats are not supported"),
        ("MXFP4_DEFAULT_CFG", "other 4-bit formats are not supported"),
        ("W4A8_AWQ_BETA_CFG", "where NVFP4 has E4M3"),
        ("W4A8_NVFP4_FP8_CFG", "where NVFP4 has E4M3"),  # Its blocks have 32 weights.
        ("INT8_SMOOTHQUANT_CFG", "is stored as I8"),
        ("MXFP8_DEFAULT_CFG", "output channel or 128x128 block"),
    ],
)
def test_modelopt_recipes_that_the_kernels_cannot_take(tmp_path, capsys, recipe, message):
    assert export(tmp_path / "out", by_modelopt(tmp_path / "m", recipe)) == 2
    assert message in capsys.readouterr().err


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
