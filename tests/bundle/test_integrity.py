"""A damaged or replaced bundle is refused, and a sound one is read only once."""

import os
import shutil

import pytest
import xxhash

import thor_trt
from tests.release import archive
from tests.support import exports
from thor_trt import cli
from thor_trt.bundle import integrity
from thor_trt.bundle.manifest import read_manifest


@pytest.fixture
def copy(tmp_path):
    return shutil.copytree(exports.bundle("t2v", "--precision", "nvfp4"), tmp_path / "copy")


@pytest.fixture
def hashed(monkeypatch):
    names, checksum = [], integrity._checksum
    monkeypatch.setattr(
        integrity, "_checksum", lambda path, *rest: names.append(path.name) or checksum(path, *rest)
    )
    return names


def zero_a_page(path):
    """The dates are put back, as `cp -p` and rsync do."""
    status = path.stat()
    with path.open("r+b") as file:
        file.seek(status.st_size // 2)
        file.write(bytes(min(4096, status.st_size // 4)))
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


def test_a_file_of_many_chunks_has_the_standard_checksum(tmp_path, monkeypatch):
    monkeypatch.setattr(integrity, "_CHUNK_BYTES", 7)
    (path := tmp_path / "x").write_bytes(content := os.urandom(1000))
    assert integrity.checksums([path], "") == {path: xxhash.xxh128_hexdigest(content)}


def test_a_copy_is_read_once_and_then_only_what_changed(copy, hashed):
    for _ in range(2):
        thor_trt.load(copy, "reference")
    assert hashed == list(read_manifest(copy)["files"])
    hashed.clear()
    (copy / "tokenizer.json").touch()
    thor_trt.load(copy, "reference")
    assert hashed == ["tokenizer.json"]


def test_a_cache_that_cannot_be_read_costs_only_a_check(copy, hashed, monkeypatch, caplog):
    monkeypatch.setenv("THOR_TRT_CACHE_DIR", "x" * 300)  # Root would ignore a folder's mode.
    thor_trt.load(copy, "reference")
    assert hashed == list(read_manifest(copy)["files"]) and "at every load" in caplog.text


@pytest.mark.parametrize("name", ["transformer_2.onnx.data", "transformer.onnx", "tokenizer.json"])
def test_one_bad_page_is_found_by_every_load(copy, name):
    thor_trt.load(copy, "reference")
    zero_a_page(copy / name)
    for entry in (thor_trt.load, thor_trt.WanPipeline):
        with pytest.raises(thor_trt.Error, match=f"{name} is damaged.*Copy the bundle again"):
            entry(copy, "reference")


def test_inspect_finds_damage_that_left_no_trace(copy, monkeypatch, capsys):
    monkeypatch.setattr(integrity, "_stamp", lambda _: str(copy))
    assert cli.main(["inspect", str(copy), "--check"]) == 0
    zero_a_page(copy / "transformer.onnx.data")
    thor_trt.load(copy, "reference")
    assert cli.main(["inspect", str(copy), "--check"]) == 1
    assert "transformer.onnx.data is damaged" in capsys.readouterr().err
    with pytest.raises(thor_trt.Error, match="damaged"):
        thor_trt.load(copy, "reference")


def test_a_bundle_without_checksums_is_not_called_whole(capsys):
    assert cli.main(["inspect", str(archive.unpacked("0.1.0") / "wan"), "--check"]) == 2
    assert "kept no checksums" in capsys.readouterr().err


def test_parts_of_two_exports_are_never_mixed(copy):
    bundle = thor_trt.load(copy, "reference")
    first = bundle["transformer"]
    copy.rename(copy.with_name("old"))
    shutil.copytree(copy.with_name("old"), copy, copy_function=shutil.copyfile)
    assert bundle["transformer"] is first
    with pytest.raises(thor_trt.Error, match="replaced or changed while it was open"):
        bundle["transformer_2"]
