"""The layouts that comfy-kitchen writes, against its own dequantisers."""

import json

import pytest
import torch

from export.checkpoints.activations import marked_full_precision
from export.checkpoints.stored_weights import StoredWeights
from export.checkpoints.tensor_files import TensorFiles
from export.wan.source.models import Source
from export.wan.source.part import Part
from tests.export import writers
from thor_trt import Error

LAYER = "blocks.0.x"
KEY = f"{LAYER}.weight"
MXFP8, INT8, AWQ = "TensorCoreMXFP8Layout", "TensorWiseINT8Layout", "TensorCoreAWQW4A16Layout"
W4A8 = "AsymW4A8Int8Layout"
ROTATED, SMALL = {"per_channel": True, "convrot": True}, {"convrot_groupsize": 64}


def written(layout, columns=256, **options):
    """A layer's tensors, and what comfy-kitchen decodes them to."""
    import comfy_kitchen
    from comfy_kitchen import tensor

    torch.manual_seed(0)
    matrix = torch.randn(160, columns) * torch.randn(160, 1).exp() * torch.randn(columns).exp()
    matrix[3] = 0
    kind = getattr(tensor, layout)
    with comfy_kitchen.use_backend("eager"):
        if layout == AWQ:  # It stores this layout, but does not quantise to it.
            codes = torch.randint(-128, 128, (160, columns // 2), dtype=torch.int8)
            scales, zeros = torch.randn(2, columns // 64, 160)
            params = kind.Params(scales, torch.float32, matrix.shape, zeros=zeros)
        else:
            codes, params = kind.quantize(matrix, **options)
        tensors = {f"weight{k}": x for k, x in kind.state_dict_tensors(codes, params).items()}
        return tensors, kind.dequantize(codes, params)


def read(folder, tensors, mark=None, in_header=False, others=None, header=None):
    if in_header:
        header = {"_quantization_metadata": json.dumps({"layers": {LAYER: mark}}), **(header or {})}
    elif mark:
        tensors = tensors | {"comfy_quant": torch.tensor(list(json.dumps(mark).encode())).byte()}
    stored = {f"{LAYER}.{name}": x.contiguous() for name, x in tensors.items()} | (others or {})
    repository, name = writers.open_file(writers.save(folder / "x.safetensors", stored, header))
    weights = StoredWeights(TensorFiles(repository, [name]), as_comfyui=True)
    weights.require(weights.shapes)
    return weights


def default_precision(weights):
    return Source({"transformer": Part({}, weights, weights)}, False, {}).needed_precision


@pytest.mark.parametrize("in_header", [False, True])
@pytest.mark.parametrize(
    ("layout", "name", "options"),
    [
        (MXFP8, "mxfp8", {}),
        (MXFP8, "mxfp8", {"columns": 96}),
        (INT8, "int8_tensorwise", {}),
        (INT8, "int8_tensorwise", {"per_channel": True}),
        (AWQ, "awq_w4a16", {}),
    ],
)
def test_it_decodes_as_comfy_kitchen_does(tmp_path, layout, name, options, in_header):
    tensors, expected = written(layout, **options)
    mark = {"format": name, "convrot": False, "full_precision_matrix_mult": True}
    weights = read(tmp_path, tensors | {"input_scale": torch.tensor(0.1)}, mark, in_header)
    weights.open()
    assert weights.shapes == {KEY: expected.shape}
    assert torch.equal(weights.tensor(KEY), expected)
    assert torch.equal(weights.tensor(KEY, slice(100, 150)), expected[100:150])
    assert default_precision(weights) == "bf16" and marked_full_precision(weights) == {KEY}


def test_fp8_layers_beside_them_keep_their_format(tmp_path):
    fp8 = {f"blocks.0.y.{k}": x for k, x in writers.fp8_comfyui(torch.ones(8, 8)).items()}
    weights = read(tmp_path, written(INT8)[0], others=fp8)
    assert default_precision(weights) is None and weights.storage(KEY).weight_format == "bf16"


def test_mxfp8_scales_as_bytes_and_as_nan(tmp_path):
    tensors, expected = written(MXFP8)
    tensors["weight_scale"] = tensors["weight_scale"].view(torch.uint8)
    assert torch.equal(read(tmp_path, tensors, {"format": "mxfp8"}).tensor(KEY), expected)
    tensors["weight_scale"][0, 0] = 255
    with pytest.raises(Error, match="NaN or infinity"):
        read(tmp_path, tensors, {"format": "mxfp8"}).tensor(KEY)


def test_mxfp8_of_another_writer_is_not_read_in_comfyuis_order(tmp_path):
    header = writers.MODELOPT_HEADER
    for options in ({}, {"mark": {"format": "mxfp8"}, "in_header": True, "header": header}):
        with pytest.raises(Error, match="has a weight_scale of shape"):
            read(tmp_path, written(MXFP8)[0], **options)


@pytest.mark.parametrize("in_header", [False, True])
@pytest.mark.parametrize(
    ("layout", "mark", "options"),
    [
        (INT8, {"convrot": True}, ROTATED),
        (INT8, {"params": {"convrot": True, **SMALL}}, ROTATED | SMALL),
        ("TensorCoreConvRotW4A4Layout", {"format": "convrot_w4a4"}, {}),
        (W4A8, {}, {}),
        (W4A8, SMALL, {"codebook": False, "group_size": 32, **SMALL}),
        (W4A8, {}, {"symmetric": False, "scale_dtype": torch.float32}),
    ],
)
def test_a_rotation_is_undone(tmp_path, monkeypatch, layout, mark, options, in_header):
    tensors, expected = written(layout, **options)
    with monkeypatch.context() as patch:  # A mark in a tensor shows only after the download.
        patch.setattr(TensorFiles, "download_bytes", lambda _: 1)
        weights = read(tmp_path, tensors, mark, in_header)
    weights.require({KEY: (160, 256)})
    assert torch.allclose(weights.tensor(KEY, slice(9, 99)), expected[9:99], atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("part", "message"), [("weight_smooth_factor", "SVDQuant"), ("weight_scale", r"shape \[7\]")]
)
def test_what_is_refused(tmp_path, part, message):
    with pytest.raises(Error, match=message):
        read(tmp_path, written(INT8, per_channel=True)[0] | {part: torch.ones(7)})


def test_four_bits_without_their_mark_are_not_read_as_eight(tmp_path):
    weights = read(tmp_path, written("TensorCoreConvRotW4A4Layout")[0])
    weights.require({KEY: (160, 256)})
    with pytest.raises(Error, match=r"not a matrix \[160, 256\]"):
        weights.tensor(KEY)
