"""Checkpoints in folders: what is read, and what is refused."""

import inspect
import json
import os

import pytest
import torch
from diffusers import WanTransformer3DModel
from safetensors.torch import load_file

from export.wan.limits import check_kernel_limits
from export.wan.source import config as wan_config
from export.wan.source.opening import open_source, reopen_source
from export.wan.source.shapes import tensor_shapes
from tests.export.editing import WEIGHTS, copy_checkpoint, edit_json, edit_tensors, shard
from tests.support import exports
from thor_trt import Error

KEY = "blocks.1.ffn.net.2.weight"
RELEASES = {
    "t2v": {},
    "i2v": {"in_channels": 36},
    "wan2.1-1.3b": {"num_attention_heads": 12, "ffn_dim": 8960},
    "ti2v": {"num_attention_heads": 24, "ffn_dim": 14336, "in_channels": 48, "out_channels": 48},
}


@pytest.fixture
def folder(tmp_path):
    return copy_checkpoint(tmp_path / "modèle two")


def assert_refused(folder, message):
    with pytest.raises(Error, match=message):
        open_source(str(folder)).fetch()


def assert_holds(part, expected):
    tensors = part.state_dict()
    assert tensors.keys() == expected.keys()
    for key, tensor in tensors.items():
        assert torch.equal(tensor, expected[key].to(tensor.dtype)), key


@pytest.mark.parametrize(
    ("variant", "parts", "channels", "per_frame", "stride"),
    [
        ("t2v", ["transformer", "transformer_2"], 16, False, (4, 8, 8)),
        ("i2v", ["transformer", "transformer_2"], 36, False, (4, 8, 8)),
        ("ti2v", ["transformer"], 48, True, (4, 16, 16)),
    ],
)
def test_each_variant(variant, parts, channels, per_frame, stride):
    path = exports.checkpoint(variant)
    source = open_source(str(path))
    assert list(source.parts) == parts
    assert (source.per_frame_timestep, source.vae_stride) == (per_frame, stride)
    for name, part in source.parts.items():
        assert part.config["in_channels"] == channels
        assert_holds(part, load_file(path / name / "diffusion_pytorch_model.safetensors"))


def test_a_pipeline_that_diffusers_saved_without_a_text_encoder_or_vae(tmp_path):
    from diffusers import UniPCMultistepScheduler, WanPipeline

    transformer = WanTransformer3DModel.from_pretrained(exports.checkpoint("ti2v") / "transformer")
    scheduler = UniPCMultistepScheduler()
    WanPipeline(None, None, None, scheduler, transformer, expand_timesteps=True).save_pretrained(
        tmp_path
    )
    source = open_source(str(tmp_path))
    assert list(source.parts) == ["transformer"] and source.per_frame_timestep
    assert source.vae_stride == (4, 16, 16) and source.base is None
    assert_holds(source.parts["transformer"], transformer.state_dict())
    assert str(exports.ROOT) not in json.dumps(source.parts["transformer"].config)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_shards(folder, dtype):
    expected = load_file(exports.checkpoint() / WEIGHTS)
    shard(folder / "transformer", dtype)
    part = open_source(str(folder)).parts["transformer"]
    assert_holds(part, expected)
    assert torch.equal(part.weights.tensor(KEY, slice(250, 999)), expected[KEY][250:].to(dtype))


@pytest.mark.parametrize("release", RELEASES)
def test_our_shapes_are_diffusers_and_within_the_kernel_limits(release):
    config = wan_config.parse_config(RELEASES[release] | {"num_layers": 2}, release)
    with torch.device("meta"):
        tensors = WanTransformer3DModel(**config).state_dict()
    assert tensor_shapes(config) == {key: tensors[key].shape for key in tensors}
    check_kernel_limits(config, "nvfp4", release)


def test_our_defaults_are_diffusers():
    parameters = inspect.signature(WanTransformer3DModel).parameters
    defaults = json.loads(json.dumps({name: p.default for name, p in parameters.items()}))
    assert defaults == wan_config.DEFAULTS


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"_class_name": "FluxTransformer2DModel"}, "FluxTransformer2DModel"),
        ({"window_size": 4}, "window_size.*may change the model"),
        ({"attention_head_dim": 64}, "attention_head_dim is 64"),
        ({"image_dim": 1280}, "is Wan2.1 I2V"),
        ({"patch_size": 2}, "patch_size is 2"),
        ({"quantization_config": {"transform_config": [{"location": "input"}]}}, "rotates the"),
        ({"num_layers": "2"}, "positive integer"),
        ({"num_layers": 10**9}, "the limit"),
        ({"eps": None}, "eps is None"),
        ({"num_layers": 1}, r"holds blocks\.1\..*would change the model"),
        ({"num_layers": 3}, r"lacks blocks\.2\."),
        ({"ffn_dim": 1024}, r"ffn.* has shape \[768\], but the config implies \[1024\]"),
    ],
)
def test_a_wrong_config(folder, changes, message):
    edit_json(folder / "transformer_2/config.json", **changes)
    assert_refused(folder, f"transformer_2.*{message}")


@pytest.mark.parametrize(
    ("changes", "precision", "message"),
    [
        ({"num_attention_heads": 65}, "bf16", "65 heads"),
        ({"ffn_dim": 784}, "nvfp4", "ffn_dim 784.*multiple of 64"),
        ({"ffn_dim": 776}, "fp8", "ffn_dim 776.*multiple of 16"),
        ({"ffn_dim": 24640}, "fp8", "up to 24576"),
        ({"text_dim": 100}, "fp8", "text_dim 100"),
        ({"in_channels": 3}, "fp8", "in_channels 3"),
    ],
)
def test_sizes_that_the_kernels_refuse(changes, precision, message):
    with pytest.raises(Error, match=f"{message}.*--no-plugins"):
        check_kernel_limits(wan_config.DEFAULTS | changes, precision, "transformer")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda tensors: tensors.pop(KEY), f"lacks {KEY}"),
        (lambda tensors: tensors.update({"x.lora_A.weight": torch.ones(1)}), "holds x.lora_A"),
        (lambda tensors: tensors.update({KEY: tensors[KEY].T.contiguous()}), f"{KEY} has shape"),
        (lambda tensors: tensors.update({KEY: tensors[KEY].to(torch.int8)}), "stored as I8"),
    ],
)
def test_wrong_tensors(folder, change, message):
    edit_tensors(folder / WEIGHTS, change)
    assert_refused(folder, message)


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        (WEIGHTS, lambda path: os.truncate(path, path.stat().st_size - 1), "truncated"),
        (WEIGHTS, lambda path: os.truncate(path, 100), "truncated"),
        (WEIGHTS, lambda path: os.truncate(path, 0), "truncated"),
        (f"{WEIGHTS}.aria2", lambda path: path.touch(), "not fully downloaded"),
        (WEIGHTS, lambda path: path.write_text("version https://git-lfs.github.com/"), "lfs pull"),
        (WEIGHTS, lambda path: path.rename(path.with_suffix(".bin")), "pickle"),
        (WEIGHTS, lambda path: path.rename(path.with_name("a.gguf")), "a.gguf is GGUF"),
        ("transformer_2", lambda path: path.rename(path.with_name("x")), "missing.*holds nothing"),
        ("transformer/config.json", lambda path: path.write_text("{"), "not valid JSON"),
        ("transformer/config.json", lambda path: path.write_text("[]"), "JSON object"),
        ("model_index.json", lambda path: edit_json(path, _class_name="Flux"), "not Wan2.2"),
        ("model_index.json", lambda path: edit_json(path, expand_timesteps="no"), "true or false"),
        ("model_index.json", lambda path: edit_json(path, boundary_ratio=875), "from 0 to 1"),
    ],
)
def test_damaged_files(folder, name, damage, message):
    damage(folder / name)
    assert_refused(folder, message)


def test_damaged_shards(folder):
    first, second, *_ = shard(folder / "transformer")
    second.write_bytes(first.read_bytes())
    assert_refused(folder, f"{second.name} repeats")
    second.unlink()
    assert_refused(folder, f"missing shards: {second.name}")
    index = folder / f"{WEIGHTS}.index.json"
    edit_json(index, weight_map={KEY: "../transformer_2/diffusion_pytorch_model.safetensors"})
    assert_refused(folder, "outside its folder")
    edit_json(index, weight_map=[])
    assert_refused(folder, "no valid weight_map")


def test_a_file_truncated_during_the_export(folder):
    source = open_source(str(folder))
    source.fetch()
    os.truncate(folder / WEIGHTS, 1000)
    with pytest.raises(Error, match="truncated"):
        source.parts["transformer"].tensor(KEY)


def test_a_path_that_is_no_folder(folder):
    assert_refused(folder / "absent", "there is no folder")
    assert_refused(folder / "absent.safetensors", "there is no file")
    assert_refused("", "there is no folder")


def test_a_config_from_windows(folder):
    path = folder / "transformer/config.json"
    path.write_text(path.read_text(), encoding="utf-8-sig", newline="\r\n")
    assert open_source(str(folder)).parts["transformer"].config["ffn_dim"] == 768


def test_reopening_what_a_manifest_describes(folder):
    origin = open_source(None).origin
    assert_holds(reopen_source(origin).parts["transformer"], load_file(folder / WEIGHTS))
    with pytest.raises(Error, match="another release's miniature"):
        reopen_source(origin | {"revision": 0})
    origin = open_source(str(folder)).origin
    with pytest.raises(Error, match=r"modèle two.*--model"):
        reopen_source(origin)
    assert reopen_source(origin, str(folder)).origin == origin
