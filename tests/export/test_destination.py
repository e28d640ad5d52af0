"""A bundle appears whole or not at all, and nothing else is lost."""

import errno
import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from export.output.destination import check_destination, check_space, staged
from tests.export.editing import ENVIRONMENT, snapshot
from thor_trt import Error


def fill(folder, content):
    manifest = {"format_version": 1, "model": "wan22", "files": {"t.onnx": 99}}
    manifest["parts"] = {"transformer": {}}
    (folder / "manifest.json").write_text(json.dumps(manifest))
    (folder / "t.onnx").write_text(content)


@pytest.fixture
def out(tmp_path):
    with staged(tmp_path / "out") as folder:
        fill(folder, "old")
    return tmp_path / "out"


def assert_only(out, content):
    assert list(out.parent.iterdir()) == [out]
    assert (out / "t.onnx").read_text() == content


def test_a_new_folder_appears_only_at_the_end(tmp_path):
    out = tmp_path / "a/b"
    with staged(out) as folder:
        fill(folder, "new")
        assert not out.exists()
    assert_only(out, "new")


def test_a_bundle_is_replaced_and_its_engines_go(out):
    (out / "transformer.engine").touch()
    with staged(out) as folder:
        fill(folder, "new")
    assert_only(out, "new")
    assert not (out / "transformer.engine").exists()


def test_what_a_killed_build_left_does_not_stop_an_export(out):
    (out / ".building-x").mkdir()
    for name in (".building-x/engine", "transformer.engine.json.partial", "timing.cache"):
        (out / name).touch()
    check_destination(out)


@pytest.mark.parametrize(
    "name",
    ["720p.engine", "old/transformer.engine", "transformer.engine.json.bak", "old/timing.cache"],
)
def test_an_engine_that_the_user_put_aside_is_not_taken_for_a_cache(out, name):
    (out / "old").mkdir()
    (out / name).touch()
    with pytest.raises(Error, match=f"would delete {name},"):
        check_destination(out)


def test_a_link_to_an_empty_folder_stays_a_link(tmp_path):
    (tmp_path / "disk").mkdir()
    (tmp_path / "link").symlink_to("disk")
    with staged(tmp_path / "link") as folder:
        fill(folder, "new")
    assert (tmp_path / "link").is_symlink() and (tmp_path / "disk/t.onnx").exists()


def test_a_place_that_cannot_be_written_is_refused_before_any_work(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "access", lambda path, _: path != tmp_path)  # Root ignores modes.
    with pytest.raises(Error, match="is not writable"):
        check_destination(tmp_path / "a/b")


def test_a_folder_of_another_user_is_refused_before_any_work(out, monkeypatch):
    monkeypatch.setattr(os, "access", lambda path, _: path != out)
    with pytest.raises(Error, match="out is not writable"):
        check_destination(out)


def test_a_reader_that_left_is_not_blamed_on_the_folder(out):
    with pytest.raises(BrokenPipeError), staged(out):
        raise BrokenPipeError
    assert_only(out, "old")


def test_a_full_disk_keeps_the_old_bundle(out):
    with pytest.raises(Error, match="No space left"), staged(out) as folder:
        fill(folder, "new")
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
    assert_only(out, "old")


def test_an_interrupt_between_the_renames_restores_the_old_bundle(out, monkeypatch):
    rename = Path.rename

    def rename_then_interrupt(path, target):
        rename(path, target)
        if path == out:
            raise KeyboardInterrupt

    monkeypatch.setattr(Path, "rename", rename_then_interrupt)
    with pytest.raises(KeyboardInterrupt), staged(out) as folder:
        fill(folder, "new")
    assert_only(out, "old")


def test_the_next_export_cleans_up_after_a_killed_one(out):
    script = (
        "import pathlib, signal, sys; from export.output.destination import staged\n"
        "with staged(pathlib.Path(sys.argv[1])) as folder:\n"
        "    (folder / 'half').touch(); signal.raise_signal(signal.SIGKILL)"
    )
    child = subprocess.run([sys.executable, "-c", script, out], env=ENVIRONMENT)
    assert child.returncode == -signal.SIGKILL
    assert (out / "t.onnx").read_text() == "old" and list(out.parent.rglob("half"))
    with staged(out) as folder:
        fill(folder, "new")
    assert_only(out, "new")
    assert not (out / "half").exists()


def test_a_second_export_to_the_same_folder_is_refused(out):
    with staged(out) as folder:
        fill(folder, "first")
        with pytest.raises(Error, match="another export"), staged(out):
            pass
    assert_only(out, "first")


@pytest.mark.parametrize(
    "files", [["notes.txt"], [".hidden"], ["manifest.json"], ["transformer.engine"]], ids=str
)
def test_a_folder_that_is_not_a_bundle_is_refused(tmp_path, files):
    for name in files:
        (tmp_path / name).write_text('{"name": "a web app", "files": {}}')
    with pytest.raises(Error, match="not a bundle"):
        check_destination(tmp_path)


def test_a_file_added_to_the_bundle_during_the_export_survives(out):
    with pytest.raises(Error, match=r"would delete videos/fox\.mp4"), staged(out) as folder:
        fill(folder, "new")
        (out / "videos").mkdir()
        (out / "videos/fox.mp4").write_text("precious")
        before = snapshot(out)
    assert snapshot(out) == before
    assert_only(out, "old")


def test_paths_that_cannot_become_a_bundle(out, monkeypatch):
    for path in (out / "t.onnx", out / "t.onnx/below"):
        with pytest.raises(Error, match=r"t\.onnx is a file"):
            check_destination(path)
    monkeypatch.chdir(out)
    with pytest.raises(Error, match="current folder"):
        check_destination(Path())


def test_needs_on_one_disk_add_up(tmp_path):
    most = shutil.disk_usage(tmp_path).free * 2 // 3
    check_space({tmp_path / "out": most})
    with pytest.raises(Error, match=r"out and .*cache, and the disk has .* free"):
        check_space({tmp_path / "out": most, tmp_path / "cache": most})


def test_what_a_killed_export_left_counts_as_free_space(out, monkeypatch):
    usage = shutil.disk_usage(out)._replace(free=500)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    (left := out.with_name(".out.partial") / "new").mkdir(parents=True)
    (left / "t.onnx.data").write_bytes(bytes(1000))
    check_space({out: 1500})
    with pytest.raises(Error, match="Make room"):
        check_space({out: 1501})
