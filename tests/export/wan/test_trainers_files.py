"""Checkpoints as trainers and ComfyUI save them, and Wan's relatives, which are refused by name."""

import json

import pytest
import torch

from export.wan.source.opening import open_source
from tests.export.editing import copy_checkpoint, edit_json, edit_tensors, shard
from tests.export.wan.test_layouts import ORIGINAL_CONFIG, STEM, assert_is
from tests.export.writers import plain, save, single_file
from thor_trt import Error
from thor_trt.models.wan_names import HIGH

ONE = torch.ones(4, 4)
CLIP = {"vision_model.embeddings.patch_embedding.weight": torch.ones(4, 3, 2, 2)}
VIDEOX_FUN = {
    **{"add_control_adapter": False, "add_ref_conv": False, "cross_attn_norm": True},
    **{"downscale_factor_control_adapter": 8, "in_dim_control_adapter": 24, "in_dim_ref_conv": 16},
    **{"hidden_size": 2048, "in_channels": 16, "in_dim": 36, "model_type": "i2v"},
    **{"patch_size": [1, 2, 2], "qk_norm": True, "text_dim": 128, "window_size": [-1, -1]},
}


def with_config(folder, config):
    single_file(folder / f"{STEM}.safetensors", tensors=plain("i2v"))
    (folder / "config.json").write_text(json.dumps(config))
    return open_source(str(folder))


@pytest.mark.parametrize("name", ["Wan2_2Transformer3DModel", "WanTransformer3DModel", None])
def test_videox_funs_config_with_its_options_off(tmp_path, name):
    config = ORIGINAL_CONFIG | VIDEOX_FUN | {"_class_name": name}
    assert_is(with_config(tmp_path, config), "i2v", [HIGH])
    with pytest.raises(Error, match="is Wan Fun Control"):
        with_config(tmp_path, config | {"add_ref_conv": True})


@pytest.mark.parametrize("prefix", ["", "model.diffusion_model.", "_orig_mod."])
@pytest.mark.parametrize("nested", [False, True])
def test_what_the_model_never_reads_is_left_out(tmp_path, prefix, nested):
    unread = {f"text_encoders.clip_h.{key}": x for key, x in CLIP.items()}
    unread |= dict.fromkeys(("model_sampling.sigmas", "vae.conv1.weight", "rope.freqs_cos"), ONE)
    unread |= {"model_ema.patch_embedding.weight": plain()["patch_embedding.weight"]}
    unread = {prefix * nested + key: x for key, x in unread.items()}
    unread[f"{prefix}blocks.0.attn2.norm_added_q.weight"] = ONE
    tensors = {prefix + key: x for key, x in plain().items()}
    source = open_source(save(tmp_path / "a.safetensors", tensors | unread))
    assert_is(source, "ti2v", [HIGH])
    assert set(source.parts[HIGH].stored.skipped) == unread.keys()


def test_blocks_that_were_compiled_one_by_one(tmp_path):
    tensors = {k.replace("blocks.1.", "blocks.1._orig_mod."): x for k, x in plain().items()}
    assert_is(open_source(save(tmp_path / "a.safetensors", tensors)), "ti2v", [HIGH])


@pytest.mark.parametrize(
    ("key", "model"),
    [
        ("blocks.0.cross_attn.k_img.weight", "Wan2.1 I2V"),
        ("vace_blocks.0.after_proj.bias", "Wan VACE"),
        ("motion_encoder.dec.direction.weight", "Wan Animate"),
        ("audio_injector.injector.0.q.weight", "Wan S2V"),
        ("control_adapter.conv.weight", "Wan Fun Control"),
    ],
)
def test_a_relative_is_refused_by_its_name(tmp_path, key, model):
    tensors = plain() | {key: ONE, "img_emb.proj.0.weight": ONE}
    with pytest.raises(Error, match=f"a.safetensors is {model}, which is not supported"):
        open_source(save(tmp_path / "a.safetensors", tensors))


@pytest.mark.parametrize(
    ("pipeline", "model"), [("WanVACEPipeline", "VACE"), ("WanAnimatePipeline", "Animate")]
)
def test_a_relatives_pipeline_too(tmp_path, pipeline, model):
    (tmp_path / "model_index.json").write_text(json.dumps({"_class_name": pipeline}))
    with pytest.raises(Error, match=f"is Wan {model}"):
        open_source(str(tmp_path))


def test_a_pipeline_with_leftovers_and_without_its_index_of_shards(tmp_path):
    folder = copy_checkpoint(tmp_path / "model", "ti2v")
    edit_json(folder / "model_index.json", _class_name="WanVideoToVideoPipeline")
    shards = shard(folder / HIGH)
    edit_json(
        folder / HIGH / "config.json", torch_dtype="bfloat16", use_adapter=False, notes="Mine"
    )
    (folder / HIGH / f"{STEM}.safetensors.index.json").unlink()
    decoder = {"decoder.final_layer_norm.weight": ONE, "lm_head.weight": ONE + 1}
    edit_tensors(folder / "text_encoder/model.safetensors", lambda x: x.update(decoder))
    assert_is(open_source(str(folder)), "ti2v", [HIGH])
    shards[0].unlink()
    with pytest.raises(Error, match="not all the shards"):
        open_source(str(folder))


@pytest.mark.parametrize(
    ("text", "helps"),
    [
        ('{"eps": 1e-6,\n}', False),
        ('// Mine\n{"eps": 1e-6}', False),
        ('{"num_layers": 3}', False),
        ('{"eps": 1e-6, "num_la', True),
        ("<!DOCTYPE html>", True),
    ],
)
def test_a_new_download_is_advised_only_if_it_would_help(tmp_path, text, helps):
    single_file(tmp_path / f"{STEM}.safetensors")
    (tmp_path / "config.json").write_text(text)
    with pytest.raises(Error) as refusal:
        open_source(str(tmp_path))
    assert ("download" in str(refusal.value).replace(str(tmp_path), "").lower()) == helps
