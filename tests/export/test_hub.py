"""`--model owner/name`, with the real client in a child process that knows only our stand-in."""

import shutil
import subprocess
import sys

import pytest

from export.wan.vae.fast_miniature import write_fast_decoder
from tests.export import writers
from tests.export.editing import ENVIRONMENT, WEIGHTS, copy_checkpoint, shard
from tests.export.hub import COMMIT, GATED_REPOSITORY, REPOSITORY, StandInHub
from tests.support import exports
from thor_trt.bundle.manifest import read_manifest

CONFIGS = [
    "model_index.json",
    *(f"{part}/config.json" for part in ("transformer", "transformer_2", "text_encoder", "vae")),
    "scheduler/scheduler_config.json",
    "tokenizer/tokenizer.json",
]
BASE_WEIGHTS = ["text_encoder/model.safetensors", "vae/diffusion_pytorch_model.safetensors"]
NO_WAITS = "from export.checkpoints import hub; hub._FIRST_WAIT_SECONDS = 0"
OPEN_REPOSITORY = """
import sys
from export.checkpoints.repository import open_repository
from export.checkpoints.text_files import read_json
from thor_trt import Error
try:
    read_json(open_repository(sys.argv[1]), sys.argv[2])
except Error as error:
    print(error)
"""
REOPEN = """
import sys
from export.wan.source.opening import reopen_source
from export.wan.vae.fast_source import reopen_fast_decoder
from thor_trt.bundle.manifest import read_manifest
origin = read_manifest(sys.argv[1])["source"]
source = reopen_source(origin)
source.fetch()
assert source.origin.items() <= origin.items() and source.download_bytes() == 0
if fast := origin.get("fast_decoder"):
    assert reopen_fast_decoder(fast, None, source.base).files.download_bytes() == 0
"""


@pytest.fixture
def hub(tmp_path):
    with StandInHub(copy_checkpoint(tmp_path / "served")) as server:
        yield server
        server.shutdown()


@pytest.fixture
def python(hub, tmp_path):
    own = ("HF_", "HUGGING")
    environment = {key: value for key, value in ENVIRONMENT.items() if not key.startswith(own)}
    environment |= {"HF_ENDPOINT": hub.url, "HF_HOME": str(tmp_path / "home"), "no_proxy": "*"}

    def run(*arguments):
        command = [sys.executable, *arguments]
        if arguments[0] == "-c":
            command[2] = f"{NO_WAITS}\n{command[2]}"
        child = subprocess.run(
            command, env=environment, cwd=tmp_path, capture_output=True, text=True
        )
        assert child.returncode == 0, child.stderr
        return child.stdout + child.stderr

    return run


def test_only_the_needed_files_are_fetched_and_only_once(hub, python, tmp_path):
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

    export = ("-m", "export", "wan22", "--model", REPOSITORY, "--precision", "nvfp4", "--no-build")
    assert f"Download: {size / 2**20:.1f} MiB" in python(*export, "--dry-run")
    assert sorted(hub.downloads) == sorted(small)

    python(*export, "--out", "bundle")
    manifest = read_manifest(tmp_path / "bundle")
    assert manifest["source"] == {"kind": "hub", "id": REPOSITORY, "revision": COMMIT}
    from_folder = exports.bundle("t2v", "--precision", "nvfp4")
    for name in manifest["files"]:
        assert (tmp_path / "bundle" / name).read_bytes() == (from_folder / name).read_bytes(), name

    assert "cached copy" not in python("-c", REOPEN, "bundle")
    hub.broken = True
    assert "using the cached copy" in python("-c", REOPEN, "bundle")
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
def test_what_goes_wrong_is_named(hub, python, repository, broken, message):
    hub.broken = broken
    assert message in python("-c", OPEN_REPOSITORY, repository, "vae/absent.json")


SHARE_TRACES = """
import export.wan.transformer.tracing, tests.support.exports
tests.support.exports.share_traces()
"""
EXPORT_EACH = """
import sys
from export.__main__ import main
for options in sys.argv[1:]:
    print("##", options)
    sys.stderr = sys.stdout
    print("status", main(["wan22", "--no-build", *options.split()]))
"""


def test_short_names_fix_the_files_the_base_and_the_preset(hub, python, tmp_path):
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
    runs = [f"--model {name} --dry-run" for name in expected]
    runs.append("--model t2v-a14b-4step --fast-decoder TAEW2_1 --out b")
    *dry_runs, whole = python("-c", SHARE_TRACES + EXPORT_EACH, *runs).split("## ")[1:]
    for printed, words in zip(dry_runs, expected.values(), strict=True):
        assert words in printed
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
    python("-c", REOPEN, "b")

    shutil.rmtree(tmp_path / "home/hub/models--lightx2v--LightWan2.2-A14B", ignore_errors=True)
    shutil.rmtree(tmp_path / "home/hub/models--Wan-AI--Wan2.2-I2V-A14B-Diffusers")
    hub.broken = True
    runs = ["--model t2v-a14b-4step --dry-run", "--model original --dry-run"]
    cached, unreachable = python("-c", EXPORT_EACH, *runs).split("## ")[1:]
    assert "status 0" in cached and "Download: none" in cached
    assert "status 2" in unreachable and "Wan2.1_VAE.pth" in unreachable and "--base" in unreachable
