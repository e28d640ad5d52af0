"""Each limit in docs/reference/limits.md: input at it is taken, and past it refused unread."""

import dataclasses
import json
import os

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

import thor_trt
from export.checkpoints.repository import open_repository
from export.checkpoints.tensor_files import TensorFiles
from export.checkpoints.text_files import read_text
from export.qwen import checkpoint
from export.qwen.config import Layer
from export.qwen.shapes import tensor_shapes
from tests.release import archive
from tests.release.tiny_bundles import QWEN
from thor_trt import Error, limits
from thor_trt.bundle.manifest import read_manifest
from thor_trt.models.geometry import Geometry
from thor_trt.models.qwen import cache_capacity
from thor_trt.video.prompts import clean_prompt

PAGE = (archive.ROOT / "docs/reference/limits.md").read_text()


@pytest.mark.parametrize(("tiled", "frames"), [(False, 285), (True, 189)])
def test_the_longest_video_at_720p(tiled, frames):
    geometry = Geometry((4, 8, 8), (1, 2, 2), tiled)
    geometry.check(1280, 720, frames)
    with pytest.raises(Error, match=f"at most {frames},"):
        geometry.check(1280, 720, frames + 4)
    assert f"{frames} frames" in PAGE


def test_a_part_refuses_too_many_tokens_on_any_backend():
    transformer = thor_trt.load(archive.bundle("wan-mxfp8"), "reference")["transformer"]
    latents = np.broadcast_to(np.float32(0), (1, 16, 1, 2, 2 * 1025))
    with pytest.raises(Error, match="too large"):
        transformer(hidden_states=latents, timestep=1, encoder_hidden_states=np.zeros((1, 1, 64)))


def test_a_videos_prompt():
    assert f"{limits.MAX_PROMPT_CHARACTERS:,}" in PAGE
    assert clean_prompt("a" * limits.MAX_PROMPT_CHARACTERS)
    with pytest.raises(Error, match="characters, and the limit is"):
        clean_prompt("a" * (limits.MAX_PROMPT_CHARACTERS + 1))


def test_the_context_stops_where_the_kernels_do():
    assert cache_capacity(limits.MAX_CONTEXT, 2**24) == limits.MAX_CONTEXT
    with pytest.raises(Error, match=f"1 to {limits.MAX_CONTEXT} tokens"):
        cache_capacity(limits.MAX_CONTEXT + 1, 2**24)


def test_a_huge_conversation_is_refused_before_it_is_looked_at():
    model = thor_trt.LanguageModel(archive.bundle("qwen"), "reference", max_context=64)
    with pytest.raises(Error, match=r"holds 64 tokens, and this has 10000.* characters"):
        model.chat([{"role": "user", "content": "a" * 10**7}])
    with pytest.raises(Error, match="holds 64 tokens, and this needs 1000000000000"):
        model.logits(range(10**12))


def make_huge(path, size):
    path.touch()
    os.truncate(path, size)  # It takes no room on the disk.


def test_a_manifest_that_is_huge(tmp_path):
    assert f"{limits.MAX_RECORD_BYTES >> 20} MiB" in PAGE
    make_huge(tmp_path / "manifest.json", limits.MAX_RECORD_BYTES + 1)
    with pytest.raises(Error, match=r"the limit is 16\.0 MiB"):
        read_manifest(tmp_path)


def test_a_checkpoints_text_and_headers(tmp_path):
    assert f"{limits.MAX_TEXT_FILE_BYTES >> 20} MiB" in PAGE and "100 MB" in PAGE
    make_huge(tmp_path / "config.json", limits.MAX_TEXT_FILE_BYTES + 1)
    with pytest.raises(Error, match=r"the limit is 128\.0 MiB"):
        read_text(open_repository(str(tmp_path)), "config.json")
    (tmp_path / "model.safetensors").write_bytes((10**8 + 1).to_bytes(8, "little"))
    make_huge(tmp_path / "model.safetensors", 2 * 10**8)
    with pytest.raises(Error, match=r"(?i)header ?too ?large"):
        TensorFiles(open_repository(str(tmp_path)), ["model.safetensors"])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"width": 128}, "but the config implies"),
        ({"experts": 8}, r"mlp\.gate\.weight has shape"),
        ({"layers": QWEN.layers[:1]}, "holds model.layers.1.self_attn.*other layers"),
        ({"layers": (*QWEN.layers, Layer(True, True))}, "lacks model.layers.2.self_attn"),
    ],
)
def test_a_wrong_config_is_refused_from_one_shard_and_the_index(tmp_path, change, message):
    shapes = tensor_shapes(QWEN)
    first, second = (f"model-0000{x}-of-00002.safetensors" for x in (1, 2))
    homes = {key: second if "layers.1" in key else first for key in shapes}
    save_file({x: torch.zeros(shapes[x]) for x in shapes if homes[x] == first}, tmp_path / first)
    (tmp_path / second).write_text("To read this would give another error.")
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": homes}))
    with pytest.raises(Error, match=message):
        checkpoint.QwenCheckpoint(
            open_repository(str(tmp_path)), dataclasses.replace(QWEN, **change)
        )
