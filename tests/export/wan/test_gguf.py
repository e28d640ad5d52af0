"""Wan's transformers in GGUF, against what diffusers makes of them."""

import itertools
import os

import pytest
import torch
from diffusers import GGUFQuantizationConfig, WanTransformer3DModel
from diffusers.quantizers.gguf.utils import dequantize_gguf_tensor

from export.__main__ import main
from export.wan.source.opening import open_source, reopen_source
from tests.export.gguf_writing import Type, write_gguf
from tests.export.hub import REPOSITORY, StandInHub
from tests.export.writers import plain
from tests.support import exports
from thor_trt import Error
from thor_trt.models.wan_names import HIGH, to_original

MIXED = (Type.Q4_K, Type.Q6_K, Type.Q8_0, Type.Q5_K, Type.Q4_0, Type.Q5_1, Type.BF16, Type.F16)


def wan_file(path, kinds=MIXED, prefix="", changes=(), fields=()):
    kinds = itertools.cycle(kinds)
    tensors = {prefix + to_original(key): x for key, x in plain().items()} | dict(changes)

    def kind_of(name, values):
        return next(kinds) if "blocks." in name and values.ndim == 2 else Type.F32

    return write_gguf(path, "wan", tensors, kind_of, fields)


@pytest.mark.parametrize("prefix", ["", "model.diffusion_model."])
def test_the_weights_are_those_of_from_single_file(tmp_path, prefix):
    file = wan_file(tmp_path / "wan.gguf", prefix=prefix)
    theirs = WanTransformer3DModel.from_single_file(
        file,
        config=str(exports.checkpoint("ti2v") / HIGH),
        quantization_config=GGUFQuantizationConfig(compute_dtype=torch.float32),
        local_files_only=True,
    )
    ours, parameters = open_source(file).parts[HIGH].weights, dict(theirs.named_parameters())
    assert ours.shapes.keys() == parameters.keys()
    for key, parameter in parameters.items():
        expected, values = dequantize_gguf_tensor(parameter).float(), ours.tensor(key)
        limit = 2e-3 * float(expected.detach().abs().max())  # diffusers decodes in FP16.
        torch.testing.assert_close(values.float(), expected, rtol=0, atol=limit)
        assert torch.equal(ours.tensor(key, slice(0, 3)), values[:3])


def test_a_matrix_that_comfyui_reshaped_is_read_by_its_own_rows(tmp_path):
    name, key = "blocks.0.ffn.2.weight", "blocks.0.ffn.net.2.weight"
    matrix = plain()[key]
    shape = {f"comfy.gguf.orig_shape.{name}": list(matrix.shape)}
    files = [
        wan_file(tmp_path / "a.gguf", [Type.Q8_0]),
        wan_file(tmp_path / "b.gguf", [Type.Q8_0], "", {name: matrix.view(-1, 32)}, shape),
    ]
    whole, reshaped = (open_source(file).parts[HIGH].weights for file in files)
    assert torch.equal(reshaped.tensor(key, slice(5, 9)), whole.tensor(key)[5:9])


@pytest.mark.parametrize(
    ("kind", "options", "chosen", "note"),
    [
        (
            Type.Q4_K,
            [],
            "bf16. Attention: bf16",
            "Q4_K, which the kernels lack, so it is decoded to",
        ),
        (Type.Q8_0, ["--precision", "fp8"], "fp8. Attention: fp8", "and rounded a second time"),
        (Type.F16, [], "fp8. Attention: fp8", None),
    ],
)
def test_blocks_are_not_rounded_again_unless_asked(tmp_path, capsys, kind, options, chosen, note):
    paths = ["--model", wan_file(tmp_path / "wan.gguf", [kind]), "--out", str(tmp_path / "out")]
    assert main(["wan22", *paths, "--dry-run", "--no-build", *options]) == 0
    printed = capsys.readouterr().out
    assert f"Linear layers: {chosen}" in printed
    assert note in printed if note else "kernels lack" not in printed


def test_a_file_that_is_cut_short_is_refused_at_once(tmp_path):
    file = wan_file(tmp_path / "wan.gguf")
    os.truncate(file, (tmp_path / "wan.gguf").stat().st_size - 1000)
    with pytest.raises(Error, match="is truncated"):
        open_source(file)


def test_on_the_hub_the_header_is_read_before_the_download(tmp_path, monkeypatch):
    (folder := tmp_path / "served").mkdir()
    expected = open_source(wan_file(folder / "wan.gguf")).parts[HIGH].state_dict()
    monkeypatch.setattr("export.checkpoints.gguf_files.MAX_HEADER_BYTES", 20_000)
    with StandInHub(folder) as server:
        server.take_the_hubs_place(monkeypatch, tmp_path / "cache")
        source = open_source(f"{REPOSITORY}/wan.gguf")
        assert source.download_bytes() == (folder / "wan.gguf").stat().st_size
        source.fetch()
        for opened in (source, reopen_source(source.origin)):
            torch.testing.assert_close(opened.parts[HIGH].state_dict(), expected, rtol=0, atol=0)
