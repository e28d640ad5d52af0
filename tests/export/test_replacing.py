"""An export never takes the place of another checkpoint's bundle unasked."""

import json
import shutil
import stat
from argparse import Namespace

import pytest

from export.__main__ import main
from export.output.destination import staged
from export.output.replacing import check_replacement, local_checkpoint
from tests.export.editing import snapshot
from tests.support import qwen_models
from thor_trt import Error

HUB = {"kind": "hub", "id": "a/b", "revision": "1"}
FOLDER = {"kind": "folder", "name": "final"}
MINIATURE = {"kind": "miniature"}


@pytest.fixture(autouse=True)
def two_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for run in "run1", "run2":
        (tmp_path / run / "final").mkdir(parents=True)


def replace(out, old, new, old_path="run1/final", new_path="run1/final", model="wan22"):
    place = old_path and local_checkpoint(Namespace(model=old_path), old)
    manifest = {"model": "wan22", "source": old, "checkpoint": place}
    (out / "manifest.json").write_text(json.dumps(manifest))
    return check_replacement(Namespace(out=out, model=[new_path], force=False), model, new)


@pytest.mark.parametrize(
    "case",
    [
        (MINIATURE, HUB),
        (HUB, HUB | {"revision": "2", "loras": [{}]}),
        (FOLDER, FOLDER, "run1/final", "./run1/final/"),
        (FOLDER, FOLDER, None),  # As 0.1.0 wrote it.
    ],
)
def test_the_same_checkpoint_or_a_miniature_is_replaced(tmp_path, case):
    assert replace(tmp_path, *case).startswith(f"Replacing the bundle in {tmp_path}")


@pytest.mark.parametrize(
    "case",
    [
        (HUB, MINIATURE),
        (HUB, HUB | {"id": "a/c"}),
        (HUB | {"files": ["t2v"]}, HUB | {"files": ["i2v"]}),
        (FOLDER, HUB, None),
        (FOLDER, FOLDER, "run1/final", "run2/final"),
        (FOLDER, FOLDER, "final", "final", "qwen3-next"),
    ],
)
def test_another_model_needs_force(tmp_path, case):
    with pytest.raises(Error, match=r"holds wan22 from .* --force"):
        replace(tmp_path, *case)


def test_a_checkpoint_is_the_same_from_any_current_folder(tmp_path, monkeypatch):
    (tmp_path / "run1/high.safetensors").touch()

    def place(local):
        return local_checkpoint(Namespace(model=[local, "a/b/low.safetensors"]), {"kind": "files"})

    first = place("run1/high.safetensors")
    monkeypatch.chdir("run2")
    assert place("../run1/high.safetensors") == first


@pytest.mark.parametrize("command", ["qwen3-next", "wan22"])
def test_a_bare_export_leaves_a_real_bundle(tmp_path, capsys, command):
    out = shutil.copytree(qwen_models.bundle("next", *qwen_models.NVFP4), tmp_path / "out")
    (out / "decoder.engine").touch()
    before = snapshot(out)
    assert main([command, "--out", str(out)]) == 2
    assert "qwen3-next from qwen_next, with its engines" in capsys.readouterr().err
    assert snapshot(out) == before
    assert main([command, "--out", str(out), "--force", "--dry-run"]) == 0
    assert "Replacing the bundle" in capsys.readouterr().out


def test_a_private_bundle_stays_private(tmp_path):
    def fill(folder, *names):
        manifest = {"format_version": 1, "model": "", "parts": {}, "files": dict.fromkeys(names)}
        for name in ("manifest.json", *names):
            (folder / name).write_text(json.dumps(manifest))

    (out := tmp_path / "out").mkdir(0o710)
    fill(out, "kept")
    (out / "manifest.json").chmod(0o640)
    (out / "kept").chmod(0o600)
    with staged(out) as folder:
        assert stat.S_IMODE(folder.stat().st_mode) == 0o710
        fill(folder, "kept", "added")
    modes = {path.name: stat.S_IMODE(path.stat().st_mode) for path in (out, *out.iterdir())}
    assert modes == {"out": 0o710, "manifest.json": 0o640, "kept": 0o600, "added": 0o640}
