"""`--model owner/name`, with the real client in a child process that knows only our stand-in."""

import subprocess
import sys

import pytest

from tests import exports
from tests.exporting.editing import ENVIRONMENT, WEIGHTS, copy_checkpoint, shard
from tests.exporting.hub import COMMIT, GATED_REPOSITORY, REPOSITORY, StandInHub
from thor_trt.bundle import read_manifest

CONFIGS = [
    "model_index.json",
    "transformer/config.json",
    "transformer_2/config.json",
    "vae/config.json",
]
OPEN_REPOSITORY = """
import sys
from export.repository import open_repository, read_json
from thor_trt import Error
try:
    read_json(open_repository(sys.argv[1]), sys.argv[2])
except Error as error:
    print(error)
"""
REOPEN = """
import sys
from export.wan.source import reopen_source
from thor_trt.bundle import read_manifest
origin = read_manifest(sys.argv[1])["source"]
source = reopen_source(origin)
source.fetch()
assert source.origin == origin and source.download_bytes() == 0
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
        child = subprocess.run(
            command, env=environment, cwd=tmp_path, capture_output=True, text=True
        )
        assert child.returncode == 0, child.stderr
        return child.stdout + child.stderr

    return run


def test_only_the_needed_files_are_fetched_and_only_once(hub, python, tmp_path):
    shards = shard(hub.folder / "transformer_2")
    for unneeded in (
        "text_encoder/model.safetensors",
        "transformer/model.bin",
        "vae/vae.safetensors",
    ):
        (hub.folder / unneeded).parent.mkdir(exist_ok=True)
        (hub.folder / unneeded).write_text("unneeded")
    weights = [WEIGHTS, *(f"transformer_2/{path.name}" for path in shards)]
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
