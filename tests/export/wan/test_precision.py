"""The layers that export gives a higher format than --precision or the checkpoint says."""

import json
from dataclasses import replace

import pytest
import torch

from export.__main__ import _parser
from export.wan.options import Options, follow_size, resolve_options
from export.wan.source import miniature
from export.wan.source.config import DEFAULTS
from export.wan.source.opening import open_source
from export.wan.source.part import Part
from export.wan.source.shapes import tensor_shapes
from export.wan.transformer.precision import choose_layers
from tests.export import writers
from tests.export.editing import edit_tensors
from tests.export.wan.quantised import assert_verifies, export, report

NVFP4 = Options("nvfp4", "fp8", 0, True)
FULL = {"format": "nvfp4", "full_precision_matrix_mult": True}


def formats(model, options=NVFP4):
    layers = choose_layers(open_source(model).parts["transformer"], options)
    return {name: layer.weight_format for name, layer in layers.items()}


@pytest.mark.parametrize(
    ("sizes", "words", "blocks"),
    [
        ({}, "", {0, 1, 2, 37, 38, 39}),
        ({}, "--fp8-ends 1", {0, 39}),
        ({}, "--fp8-ends 0", set()),
        ({"num_attention_heads": 12, "num_layers": 30}, "", set()),
    ],
)
def test_the_blocks_at_a14bs_ends_stay_in_fp8(sizes, words, blocks):
    config = DEFAULTS | sizes
    part = Part(config, miniature.RandomWeights(tensor_shapes(config), "transformer", 0))
    args = _parser().parse_args(["wan22", "--precision", "nvfp4", *words.split()])
    layers = choose_layers(part, follow_size(resolve_options(args), args, config))
    for name, layer in layers.items():
        assert layer.weight_format == ("fp8" if int(name.split(".")[1]) in blocks else "nvfp4")


def test_a_checkpoint_in_nvfp4_keeps_its_ends(tmp_path, capsys):
    model = writers.single_file(tmp_path / "a.safetensors", writers.lightx2v)
    assert set(formats(model, replace(NVFP4, fp8_ends=3)).values()) == {"nvfp4"}
    assert export(tmp_path / "out", model, "--fp8-ends", "1") == 2
    assert "this export rounds none" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("writer", "expected"),
    [
        (writers.modelopt, "fp8"),
        (writers.compressed_tensors, "fp8"),
        (writers.comfyui, "nvfp4"),
        (writers.lightx2v, "nvfp4"),
    ],
)
def test_nvfp4_without_activation_scales(tmp_path, writer, expected):
    def weight_only(weight):
        return {key: x for key, x in writer(weight).items() if not key.startswith("input_")}

    model = writers.single_file(tmp_path / "a.safetensors", weight_only)
    assert set(formats(model).values()) == {expected}
    asked, of_0_1_0 = replace(NVFP4, quantise_activations=True), vars(NVFP4).copy()
    del of_0_1_0["quantise_activations"]
    assert set(formats(model, asked).values()) == {"nvfp4"}
    assert Options.of_manifest(of_0_1_0) == asked


def test_comfyuis_marks_in_the_header_and_in_a_tensor(tmp_path, capsys):
    model = writers.single_file(tmp_path / "a.safetensors", writers.comfyui)
    mark = torch.tensor(list(json.dumps(FULL).encode()), dtype=torch.uint8)
    edit_tensors(model, lambda tensors: tensors.update({"blocks.1.ffn.2.comfy_quant": mark}))
    assert export(tmp_path / "out", model) == 0
    assert "1 layers of transformer are marked as full precision" in capsys.readouterr().out
    higher = {n: x["format"] for n, x in report(tmp_path / "out").items() if x["format"] != "nvfp4"}
    assert higher == {"blocks.1.ffn.net.2": "bf16"}
    assert_verifies(tmp_path / "out", model)

    header = {"_quantization_metadata": json.dumps({"layers": {"blocks.0.cross_attn.q": FULL}})}
    model = writers.single_file(
        tmp_path / "b.safetensors", writers.fp8_comfyui, prefix="model.", metadata=header
    )
    found = formats(model, replace(NVFP4, precision="fp8"))
    assert [name for name in found if found[name] == "bf16"] == ["blocks.0.attn2.to_q"]
