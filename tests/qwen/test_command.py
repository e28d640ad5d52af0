"""The export command, what it refuses, and the engine profiles of its bundle."""

import json
import math
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from benchmarks import qwen_decode
from benchmarks.qwen_config import NEXT_80B
from engines.planning import plan_jobs
from engines.profiles import Size
from export.__main__ import main
from export.qwen.config import parse_config, tensor_shapes
from export.qwen.costs import costs
from export.qwen.options import Options
from export.qwen.source import open_source
from tests.exporting.hub import REPOSITORY, StandInHub
from tests.qwen import models
from thor_trt import Error
from thor_trt.bundle import read_manifest

NORM = "model.language_model.norm.weight"


def test_the_miniature_says_so_and_verifies(tmp_path, capsys):
    out = str(tmp_path / "bundle")
    assert main(["qwen3-next", "--precision", "NVFP4", "--no-build", "--out", out]) == 0
    printed = capsys.readouterr().out
    assert printed.startswith("No --model was given")
    assert "Bytes read per token: 5.7 MB" in printed
    assert "Ceiling on Thor" in printed
    assert read_manifest(out)["config"]["stop_tokens"] == [256, 258]
    assert main(["verify", out, "--backend", "reference"]) == 0


@pytest.mark.parametrize(
    ("variant", "options", "formats"),
    [
        ("next", models.NVFP4, ("nvfp4", "fp8")),
        ("next", models.BF16, ("bf16", "bf16")),
        ("dense", ("--dense", "nvfp4"), ("fp8", "nvfp4")),
    ],
)
def test_the_bundle_has_the_formats_and_size_that_were_announced(variant, options, formats):
    manifest = read_manifest(models.bundle(variant, *options))
    assert Options(**manifest["options"]) == Options(*formats)
    stored = costs(models.CONFIGS[variant], Options(*formats)).stored
    assert stored <= manifest["files"]["decoder.onnx.data"] <= 1.01 * stored


def test_the_released_config_gives_the_published_sizes():
    released = NEXT_80B.to_transformers() | {"rope_theta": 10000000, "rope_scaling": None}
    del released["layer_types"], released["rope_parameters"]  # transformers 4 has neither.
    assert parse_config(released, "config.json") == NEXT_80B
    assert sum(map(math.prod, tensor_shapes(NEXT_80B).values())) == 79_674_391_296
    per_token = costs(NEXT_80B, Options("nvfp4", "fp8")).per_token
    assert per_token() == pytest.approx(3.11e9, rel=0.005)
    assert per_token(1) - per_token() == 24 * 1024


def edit_config(**changes):
    def edit(folder):
        config = json.loads((folder / "config.json").read_text())
        config["text_config"] |= changes
        (folder / "config.json").write_text(json.dumps(config))

    return edit


def edit_tensors(changes):
    def edit(folder):
        tensors = load_file(folder / "model.safetensors") | changes
        kept = {key: x.clone() for key, x in tensors.items() if x is not None}
        save_file(kept, folder / "model.safetensors")

    return edit


def write(name, text):
    return lambda folder: (folder / name).write_text(text)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (edit_config(quantization_config={"quant_method": "fp8"}), "quantised weights"),
        (write("hf_quant_config.json", "{}"), "quantised weights"),
        (edit_tensors({"lm_head.weight_scale_inv": torch.ones(3, 2)}), "quantised weights"),
        (edit_tensors({NORM: torch.ones(256).to(torch.float8_e4m3fn)}), "F8_E4M3"),
        (edit_tensors({NORM: None}), f"lacks {NORM}"),
        (edit_tensors({NORM: torch.full((256,), torch.nan)}), "NaN"),
        (edit_tensors({"lm_head.bias": torch.ones(384)}), "holds lm_head.bias"),
        (edit_config(model_type="llama"), "'llama'"),
        (edit_config(head_dim=128), "head_dim is 128"),
        (edit_config(rope_scaling={"rope_type": "yarn"}), "'yarn'"),
        (edit_config(num_experts=8), "the config implies"),
        (edit_config(num_experts_per_tok=17), "17 of 16"),
        (edit_config(hidden_size="wide"), "positive integer"),
        (edit_config(hidden_size=200), "multiple of 64"),
        (edit_config(layer_types=["mamba"] * 4), "layer_types"),
        (write("model.safetensors", "cut short"), "truncated"),
        (write("tokenizer.json", "{"), "tokenizer.json is damaged"),
        (lambda folder: (folder / "config.json").unlink(), "config.json is missing"),
    ],
)
def test_a_bad_checkpoint_is_refused(tmp_path, capsys, damage, message):
    folder = shutil.copytree(models.checkpoint("flat"), tmp_path / "model")
    damage(folder)
    assert main(["qwen3-next", "--model", str(folder), "--out", str(tmp_path / "out")]) == 2
    assert message in capsys.readouterr().err
    assert list(tmp_path.iterdir()) == [folder]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["qwen3-next", "--size", "64x64"], "are for video"),
        (["qwen3-next", "--max-context", "0"], "1 to 4096"),
        (["wan22", "--max-context", "64"], "for language models"),
    ],
)
def test_bad_engine_options_are_refused_first(tmp_path, capsys, words, message):
    assert main([*words, "--out", str(tmp_path / "out")]) == 2
    assert message in capsys.readouterr().err


def test_a_hub_checkpoint_is_fetched_only_when_needed(tmp_path, monkeypatch):
    from huggingface_hub import constants

    with StandInHub(models.checkpoint("next")) as hub:
        template = hub.url + "/{repo_id}/resolve/{revision}/{filename}"
        settings = {"ENDPOINT": hub.url, "HUGGINGFACE_CO_URL_TEMPLATE": template}
        for name, value in (settings | {"HF_HUB_CACHE": str(tmp_path)}).items():
            monkeypatch.setattr(constants, name, value)
        source = open_source(REPOSITORY)
        assert source.download_bytes() > 2 * 9e6
        assert not any("safetensors" in name for name in hub.downloads)
        source.fetch()
        hub.shutdown()
    assert torch.equal(
        source.weights.tensor("lm_head.weight"), models.upstream("next").lm_head.weight
    )


def test_an_engine_has_a_prefill_and_a_decode_profile():
    folder = models.bundle("next", *models.NVFP4)
    (job,) = plan_jobs(folder, None, None, 3000)
    prefill, decode = job.profiles
    assert prefill.smallest == decode.smallest == decode.largest
    assert (decode.largest["input_ids"], decode.largest["logit_rows"]) == ((1, 1), (1,))
    assert prefill.largest == decode.largest | {"input_ids": (1, 2048), "logit_rows": (256,)}
    assert decode.largest["key_cache.3"] == (1, 2, 3000, 256)
    assert decode.largest["state.0"] == (1, 4, 128, 128)
    with pytest.raises(Error, match="1 to 4096"):
        plan_jobs(folder, None, None, 4097)
    with pytest.raises(Error, match="for video"):
        plan_jobs(folder, [Size(64, 64)], None)


def test_the_benchmark_runs_at_a_small_size():
    def time_ms(work):
        assert 0.3 < work().float().std() < 3  # Else its weights would overflow or vanish at depth.
        return 2.0

    rows = qwen_decode.measure(
        models.CONFIGS["next"], "reference", "CPU", time_ms, 1e6, (8, 40), 12
    )
    assert [row.name for row in rows] == ["qwen_decode", "qwen_decode_40", "qwen_prefill_12"]
    assert rows[0].ratio == pytest.approx(5.7 / 2, rel=0.02)
