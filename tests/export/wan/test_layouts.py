"""The original repository's folders, single files, `--base` and presets."""

import json
import os
import shutil

import pytest
import torch
from diffusers.loaders.single_file_utils import convert_wan_transformer_to_diffusers
from safetensors.torch import load_file

from export.__main__ import main
from export.wan.source.opening import open_source
from tests.export.editing import edit_json, snapshot
from tests.export.writers import plain, save, single_file
from tests.support import exports
from thor_trt import Error
from thor_trt.bundle.manifest import read_manifest
from thor_trt.models.wan_names import HIGH, LOW, expert_named_by
from thor_trt.models.wan_preset_names import preset_named_by

ORIGINAL_CONFIG = {
    "_class_name": "WanModel",
    **{"dim": 256, "eps": 1e-06, "ffn_dim": 768, "freq_dim": 256, "in_dim": 16, "out_dim": 16},
    **{"model_type": "t2v", "num_heads": 2, "num_layers": 2, "text_len": 512},
}
STEM = "diffusion_pytorch_model"


def assert_is(source, variant, parts):
    expected = open_source(str(exports.checkpoint(variant)))
    assert list(source.parts) == parts
    assert source.per_frame_timestep == expected.per_frame_timestep
    assert source.vae_stride == expected.vae_stride
    for name, part in source.parts.items():
        assert part.config == expected.parts[name].config
        torch.testing.assert_close(part.state_dict(), plain(variant, name), rtol=0, atol=0)


def expert_file(folder, name, part=HIGH, variant="t2v"):
    return single_file(folder / f"{name}.safetensors", tensors=plain(variant, part))


@pytest.fixture
def original(tmp_path):
    for part, name in {HIGH: "high_noise_model", LOW: "low_noise_model"}.items():
        expert_file(tmp_path / name, STEM, part)
        (tmp_path / name / "config.json").write_text(json.dumps(ORIGINAL_CONFIG))
    return tmp_path


def run(capsys, *options):
    capsys.readouterr()
    status = main(["wan22", "--no-build", *map(str, options)])
    printed = capsys.readouterr()
    return status, printed.err if status else printed.out


def test_our_original_names_are_those_that_diffusers_converts(tmp_path):
    tensors = load_file(single_file(tmp_path / "a.safetensors"))
    assert len(tensors.keys() & plain().keys()) == 2  # The patch embedding's.
    torch.testing.assert_close(convert_wan_transformer_to_diffusers(tensors), plain())


def test_the_original_layout(original):
    assert_is(open_source(str(original)), "t2v", [HIGH, LOW])
    assert_is(open_source(str(original / "low_noise_model")), "t2v", [LOW])
    (original / "high_noise_model/config.json").unlink()
    assert_is(open_source(str(original)), "t2v", [HIGH, LOW])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"num_layers": 3}, r"lacks blocks\.2"),
        ({"dim": 512}, "dim is 512"),
        ({"in_dim": 36}, "patch_embedding.weight has shape"),
        ({"window_size": [4, 4]}, "window_size"),
        ({"_class_name": "WanModel_S2V"}, "is Wan S2V"),
    ],
)
def test_an_original_config_that_disagrees(original, changes, message):
    edit_json(original / "low_noise_model/config.json", **changes)
    with pytest.raises(Error, match=f"low_noise_model.*{message}"):
        open_source(str(original))


@pytest.mark.parametrize("prefix", ["", "model.diffusion_model.", "diffusion_model."])
@pytest.mark.parametrize("variant", ["i2v", "ti2v"])
def test_a_single_file_gives_its_own_config(tmp_path, variant, prefix):
    blob = single_file(tmp_path / "blobs/0a1b", tensors=plain(variant), prefix=prefix)
    link = tmp_path / "modèle one.safetensors"  # As in the Hugging Face cache.
    link.symlink_to(blob)
    assert_is(open_source(str(link)), variant, [HIGH])


def test_two_files_give_the_bundle_of_their_folder_and_verify(tmp_path, capsys):
    high, low = expert_file(tmp_path, "a_high"), expert_file(tmp_path, "a_low", LOW)
    assert_is(open_source(low), "t2v", [LOW])
    models, out, base = ("--model", high, "--model", low), tmp_path / "out", exports.checkpoint()
    status, printed = run(capsys, *models, "--base", base, "--precision", "nvfp4", "--out", out)
    assert status == 0 and f"verify {out} {' '.join(models)} --base {base}" in printed
    assert read_manifest(out)["source"] == {
        "kind": "files",
        "files": ["a_high.safetensors", "a_low.safetensors"],
        "base": {"kind": "folder", "name": "t2v"},
    }
    ours, theirs = snapshot(out), snapshot(exports.bundle("t2v", "--precision", "nvfp4"))
    assert [path.name for path in ours if ours[path] != theirs[path]] == ["manifest.json"]
    assert read_manifest(out)["config"]["boundary_ratio"] == 0.875
    verify = ["verify", str(out), *models, "--backend", "reference"]
    assert main(verify) == 2 and "Say where that is with --base" in capsys.readouterr().err
    assert main([*verify, "--base", str(base)]) == 0


def test_what_lies_outside_the_prefix_is_reported(tmp_path, capsys):
    tensors = {f"model.diffusion_model.{key}": x for key, x in plain().items()}
    file = save(tmp_path / "all.safetensors", tensors | {"vae.conv.weight": torch.ones(1)})
    assert "also holds vae.conv.weight" in run(capsys, "--model", file, "--dry-run")[1]


def written(folder, name, content):
    (folder / name).write_bytes(content)
    return folder / name


def pickled(folder, name):
    torch.save({}, folder / name)
    return folder / name


def truncated(folder):
    os.truncate(file := expert_file(folder, "a"), 100_000)
    return file


def with_tensors(folder, tensors):
    return save(folder / "a.safetensors", tensors)


def qwen(folder):
    return written(folder, "config.json", b'{"model_type": "qwen3_next"}').parent


ONE = torch.ones(4, 4)
MISTAKES = {
    "a.gguf is truncated": lambda d: [written(d, "a.gguf", b"GGUF")],
    "a.gguf is only a Git LFS": lambda d: [written(d, "a.gguf", b"version https://git-lfs.github")],
    "llama-gguf-split": lambda d: [written(d, "a-00001-of-00002.gguf", b"GGUF")],
    "names the file itself": lambda d: [written(d, "a.gguf", b"GGUF").parent],
    "a.safetensors is GGUF": lambda d: [written(d, "a.safetensors", b"GGUF" + bytes(99))],
    "a.pth is a pickle": lambda d: [pickled(d, "a.pth")],
    "a.safetensors is a pickle": lambda d: [pickled(d, "a.safetensors")],
    "git lfs pull": lambda d: [written(d, "a.safetensors", b"version https://git-lfs.github")],
    "a.safetensors is truncated": lambda d: [truncated(d)],
    "not a whole Wan transformer": lambda d: [with_tensors(d, {"double_blocks.0.weight": ONE})],
    "Give it to --lora": lambda d: [with_tensors(d, {"blocks.0.ffn.0.lora_up.weight": ONE})],
    "holds extra.weight": lambda d: [with_tensors(d, plain() | {"extra.weight": ONE})],
    "as head.head.bias and as": lambda d: [with_tensors(d, plain() | {"head.head.bias": ONE})],
    "'qwen3_next' model, not Wan": lambda d: [qwen(d)],
    "several models: a.safetensors, b": lambda d: (
        [expert_file(d, "a"), expert_file(d, "b")] and [d]
    ),
    "named as the low-noise": lambda d: [expert_file(d, "a_LOW"), expert_file(d, "a_HIGH")],
    "as both experts": lambda d: [expert_file(d, "a")] * 2,
    "was given as both": lambda d: [expert_file(d, "a"), f"{d}/./a.safetensors"],
    "model_index.json holds no weights": lambda d: [exports.checkpoint() / "model_index.json"],
    "is only one shard": lambda d: [expert_file(d, "a-00001-of-00002")],
    "in a folder of its own": lambda d: (
        [written(d, f"{x}.safetensors.index.json", b"{}") for x in "ab"] and [d]
    ),
    "of different models": lambda d: [expert_file(d, "a"), expert_file(d, "b", variant="i2v")],
    "is a whole model": lambda d: [exports.checkpoint(), expert_file(d, "b")],
}


@pytest.mark.parametrize("message", MISTAKES)
def test_a_wrong_model_is_one_line_and_status_2(tmp_path, capsys, message):
    models = [word for model in MISTAKES[message](tmp_path) for word in ("--model", model)]
    status, printed = run(capsys, *models, "--out", tmp_path / "out")
    assert status == 2 and message in printed and printed.count("\n") == 1
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("name", "boundary", "note"),
    [("a_high", 0.875, "one expert of two"), ("a", None, "will run every step")],
)
def test_one_transformer_on_a_base_of_two(tmp_path, name, boundary, note):
    source = open_source(expert_file(tmp_path, name), str(exports.checkpoint()))
    assert source.boundary_ratio == boundary and note in source.notes[0]


def test_two_experts_on_a_base_of_one(tmp_path):
    models = expert_file(tmp_path, "a"), expert_file(tmp_path, "b", LOW)
    with pytest.raises(Error, match="no boundary_ratio"):
        open_source(models, str(exports.checkpoint("fastwan")))


def test_verify_refuses_a_base_for_transformers_alone(capsys):
    bundle = exports.bundle("ti2v", "--base", "none")
    verify = ["verify", str(bundle), "--model", str(exports.checkpoint("ti2v"))]
    assert main([*verify, "--base", str(exports.checkpoint("ti2v"))]) == 2
    assert "Leave out --base" in capsys.readouterr().err
    assert main([*verify, "--base", "None", "--backend", "reference"]) == 0


def test_a_base_of_another_model(tmp_path, capsys):
    model = expert_file(tmp_path, "a")
    status, printed = run(capsys, "--model", model, "--base", exports.checkpoint("ti2v"))
    assert status == 2 and "in_channels 48, and --model has 16" in printed


@pytest.mark.parametrize(
    ("name", "expert"),
    [
        ("x/wan2.2_i2v_A14b_high_noise_lora_rank64.safetensors", HIGH),
        ("Wan2_2-T2V-A14B-LOW_fp8_e4m3fn_scaled.safetensors", LOW),
        ("myStyleLowNoise.safetensors", LOW),
        ("style_highnoise_low_rank.safetensors", HIGH),
        ("high/flow_highlights_low-poly.safetensors", None),
        ("high_and_low.safetensors", None),
    ],
)
def test_the_expert_in_a_name(name, expert):
    assert expert_named_by(name) == expert


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ("", ["vsa, sparsity 0.8", "Preset fastwan-1.3b, which these weights were trained for"]),
        ("--sparsity 0", ["vsa, sparsity 0.", "set the sparsity to 0 instead"]),
        ("--preset NONE", ["vsa, sparsity 0."]),
        ("--preset fastwan-14b", ["vsa, sparsity 0.9", "Preset fastwan-14b: "]),
        ("--attention mxfp8", ["mxfp8, sparsity 0.", "to_gate_compress layers are left out"]),
        ("--no-plugins", ["bf16, sparsity 0.", "to_gate_compress layers are left out"]),
    ],
)
def test_a_known_checkpoint_brings_its_preset(tmp_path, capsys, options, expected):
    model = shutil.copytree(exports.checkpoint("fastwan"), tmp_path / "FastWan2.1-T2V-1.3B")
    status, printed = run(capsys, "--model", model, "--dry-run", *options.split())
    assert status == 0 and all(words in printed for words in expected), printed


def test_a_shard_that_is_the_only_one_is_a_whole_model(tmp_path):
    assert_is(open_source(expert_file(tmp_path, "a-00001-of-00001")), "t2v", [HIGH])


def test_the_current_folder_names_no_model_that_lies_elsewhere(tmp_path, monkeypatch):
    expert_file(tmp_path, "plain")
    expert_file(tmp_path / "low_noise_model", STEM)
    inside = expert_file(tmp_path / "FastWan2.1-T2V-1.3B", "inside")
    monkeypatch.chdir(tmp_path / "FastWan2.1-T2V-1.3B")
    assert open_source("../plain.safetensors").preset is None
    assert preset_named_by(["Wan-AI/Wan2.2-T2V-A14B-Diffusers"]) is None
    assert preset_named_by(["FastVideo/FastWan2.1-T2V-14B-480P-Diffusers"]) == "fastwan-14b"
    for model in (".", "inside.safetensors", inside):
        assert open_source(model).preset == "fastwan-1.3b"
    (tmp_path / "low_noise_model/below").mkdir()
    monkeypatch.chdir(tmp_path / "low_noise_model/below")
    assert list(open_source("..").parts) == [LOW]


def test_a_vsa_checkpoint_can_run_dense_without_its_gates():
    bundle, model = exports.bundle("fastwan", "--attention", "fp8"), exports.checkpoint("fastwan")
    assert read_manifest(bundle)["config"]["preset"]["timesteps"] == [1000, 757, 522]
    assert main(["verify", str(bundle), "--model", str(model), "--backend", "reference"]) == 0
