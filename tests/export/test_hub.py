"""`--model owner/name`, with the real client and our stand-in for the Hub."""

import shutil

import pytest

from export.__main__ import main
from export.checkpoints.repository import open_repository
from export.checkpoints.text_files import read_json
from export.wan.source.opening import reopen_source
from export.wan.vae.fast_miniature import write_fast_decoder
from export.wan.vae.fast_source import reopen_fast_decoder
from tests.export import writers
from tests.export.editing import WEIGHTS, copy_checkpoint, shard
from tests.export.hub import COMMIT, GATED_REPOSITORY, REPOSITORY, StandInHub
from tests.support import exports
from thor_trt import Error
from thor_trt.bundle.manifest import read_manifest

CONFIGS = [
    "model_index.json",
    *(f"{part}/config.json" for part in ("transformer", "transformer_2", "text_encoder", "vae")),
    "scheduler/scheduler_config.json",
    "tokenizer/tokenizer.json",
]
BASE_WEIGHTS = ["text_encoder/model.safetensors", "vae/diffusion_pytorch_model.safetensors"]


@pytest.fixture
def hub(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("export.checkpoints.hub._FIRST_WAIT_SECONDS", 0)
    with StandInHub(copy_checkpoint(tmp_path / "served")) as server:
        server.take_the_hubs_place(monkeypatch, tmp_path / "cache")
        yield server
        server.shutdown()


@pytest.fixture
def export(capsys):
    def run(options):
        status = main(["wan22", "--no-build", *options.split()])
        return f"{''.join(capsys.readouterr())}status {status}"

    return run


def reopen(bundle):
    origin = read_manifest(bundle)["source"]
    source = reopen_source(origin)
    source.fetch()
    assert source.origin.items() <= origin.items() and source.download_bytes() == 0
    if fast := origin.get("fast_decoder"):
        assert reopen_fast_decoder(fast, None, source.base).files.download_bytes() == 0


def test_only_the_needed_files_are_fetched_and_only_once(hub, export, tmp_path, capsys, caplog):
    shards = shard(hub.folder / "transformer_2")
    for unneeded in (
        "text_encoder/model.fp16.safetensors",
        "tokenizer/spiece.model",
        "transformer/model.bin",
        "vae/vae.safetensors",
    ):
        (hub.folder / unneeded).write_text("unneeded")
    weights = [WEIGHTS, *BASE_WEIGHTS, *(f"transformer_2/{path.name}" for path in shards)]
    small = [*CONFIGS, "transformer_2/diffusion_pytorch_model.safetensors.index.json"]
    size = sum((hub.folder / name).stat().st_size for name in weights)

    options = f"--model {REPOSITORY} --precision nvfp4"
    assert f"Download: {size / 2**20:.1f} MiB" in export(f"{options} --dry-run")
    assert sorted(hub.downloads) == sorted(small)

    assert "status 0" in export(f"{options} --out bundle")
    manifest = read_manifest(tmp_path / "bundle")
    assert manifest["source"] == {"kind": "hub", "id": REPOSITORY, "revision": COMMIT}
    from_folder = exports.bundle("t2v", "--precision", "nvfp4")
    for name in manifest["files"]:
        assert (tmp_path / "bundle" / name).read_bytes() == (from_folder / name).read_bytes(), name

    for hub.broken in False, True:
        reopen("bundle")
        assert ("using the cached copy" in "".join(capsys.readouterr()) + caplog.text) == hub.broken
    assert sorted(hub.downloads) == sorted(small + weights)


@pytest.mark.parametrize(
    ("repository", "broken", "message"),
    [
        ("someone/typo", False, "no such repository"),
        (GATED_REPOSITORY, False, "gated"),
        (REPOSITORY, True, "Check the network"),
        (REPOSITORY, False, "vae/absent.json is missing; the folder holds config.json"),
    ],
)
def test_what_goes_wrong_is_named(hub, repository, broken, message):
    hub.broken = broken
    with pytest.raises(Error, match=message):
        read_json(open_repository(repository), "vae/absent.json")


def test_short_names_fix_the_files_the_base_and_the_preset(hub, export, tmp_path):
    for task in ("T2V", "I2V"):
        hub.folders[f"Wan-AI/Wan2.2-{task}-A14B-Diffusers"] = exports.checkpoint(task.lower())
    for repository, variant in {
        "Wan-AI/Wan2.2-TI2V-5B": "ti2v",
        "FastVideo/FastWan2.2-TI2V-5B-FullAttn": "ti2v",
        "FastVideo/FastWan2.1-T2V-1.3B": "fastwan",
        "FastVideo/FastWan2.1-T2V-14B-480P": "fastwan",
    }.items():
        hub.folders[f"{repository}-Diffusers"] = exports.checkpoint(variant)
    for task, repository in {"T2V": "Wan2.2-NVFP4-Sparse", "I2V": "LightWan2.2-A14B"}.items():
        folder = hub.folders[f"lightx2v/{repository}"] = tmp_path / repository
        for level, part in {"high": "transformer", "low": "transformer_2"}.items():
            path = folder / f"Wan2.2-{task}-A14B_NVFP4_Sparse_{level}.safetensors"
            writers.single_file(path, writers.lightx2v, writers.plain(task.lower(), part))
            path.with_stem(f"{path.stem}_comfy").write_text("unneeded")
    for folder, part in {
        "high_noise_model": "transformer",
        "low_noise_model": "transformer_2",
    }.items():
        path = tmp_path / "original" / folder / "diffusion_pytorch_model.safetensors"
        writers.single_file(path, tensors=writers.plain("i2v", part))
    (tmp_path / "original/Wan2.1_VAE.pth").write_text("never read")
    tiny = hub.folders["lightx2v/Autoencoders"] = tmp_path / "tiny"
    tiny.mkdir()
    write_fast_decoder(tiny / "taew2_1.safetensors", "t2v")

    two, one = (f"{x}, text encoder and VAE in BF16. Linear layers:" for x in ("_2", "transformer"))
    expected = {
        "t2v-a14b": f"{two} fp8. Attention: fp8, sparsity 0.\n",
        "I2V-A14B": f"{two} fp8. Attention: fp8, sparsity 0.\n",
        "ti2v-5b": f"{one} fp8. Attention: fp8, sparsity 0.\n",
        "fastwan-5b": f"{one} fp8. Attention: fp8, sparsity 0.\nPreset fastwan,",
        "fastwan-1.3b": f"{one} fp8. Attention: vsa, sparsity 0.8.\n",
        "fastwan-14b": f"{one} fp8. Attention: vsa, sparsity 0.9.\n",
        "i2v-a14b-4step": "Wan-AI/Wan2.2-I2V-A14B-Diffusers.\nPreset 4step-sparse-i2v,",
        "original": "never opens Wan2.1_VAE.pth. It takes the text encoder and VAE from Wan-AI/"
        "Wan2.2-I2V-A14B-Diffusers",
        "original --base none": "transformers alone",
        "lightx2v/LightWan2.2-A14B/x.safetensors": "is missing; the folder holds Wan2.2-I2V",
        "lightx2v/LightWan2.2-A14B": "holds several models",
    }
    for name, words in expected.items():
        assert words in export(f"--model {name} --dry-run")
    whole = export("--model t2v-a14b-4step --fast-decoder TAEW2_1 --out b")
    assert "status 0" in whole and "read as lightx2v" in whole
    files = [f"Wan2.2-T2V-A14B_NVFP4_Sparse_{level}.safetensors" for level in ("high", "low")]
    weights = [name for name in hub.downloads if not name.endswith(".json")]
    assert weights == ["taew2_1.safetensors", *files, *BASE_WEIGHTS]
    manifest = read_manifest(tmp_path / "b")
    assert manifest["source"]["files"] == files
    assert manifest["source"]["base"]["id"] == "Wan-AI/Wan2.2-T2V-A14B-Diffusers"
    assert (manifest["options"]["precision"], manifest["options"]["sparsity"]) == ("nvfp4", 0.9)
    assert manifest["config"]["preset"]["steps"] == 4
    assert "vae_decoder_next" in manifest["parts"] and manifest["config"]["boundary_ratio"] == 0.875
    reopen("b")

    shutil.rmtree(tmp_path / "cache/models--lightx2v--LightWan2.2-A14B", ignore_errors=True)
    shutil.rmtree(tmp_path / "cache/models--Wan-AI--Wan2.2-I2V-A14B-Diffusers")
    hub.broken = True
    cached, unreachable = (export(f"--model {x} --dry-run") for x in ("t2v-a14b-4step", "original"))
    assert "status 0" in cached and "Download: none" in cached
    assert "status 2" in unreachable and "Wan2.1_VAE.pth" in unreachable and "--base" in unreachable
