"""When an engine is reused, when it is refused, and what happens when memory is short."""

import errno
import json
import logging
import os
import shlex
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest

import thor_trt
from engines import planning
from engines.__main__ import main
from export.output.destination import staged
from tests.engines import bundles
from tests.runtime import stand_ins
from tests.support.stand_in import tensorrt
from thor_trt import Error, library
from thor_trt.machine import gpu_driver, host_memory
from thor_trt.runtime.loading import open_backend
from thor_trt.runtime.trt import device

SMALL = "--size", "64x32", "--frames", "9"
X = np.ones((1, 16, 1, 4, 8))


@pytest.fixture
def folder(cuda, tmp_path):
    source = bundles.write(tmp_path / "source", plugin=True)
    return stand_ins.with_engines(source, tmp_path / "it's a $bundle", *SMALL)


@pytest.fixture
def builds(capsys):
    """Whether the command built the engine, rather than reusing it."""

    def run(folder, *options):
        capsys.readouterr()
        assert main(["build", str(folder), *options]) == 0
        printed = capsys.readouterr().out
        assert ("Wrote" in printed) != ("is up to date" in printed)
        return "Wrote" in printed

    return run


@pytest.fixture
def memory(tmp_path, monkeypatch):
    def set_kibibytes(free, available, driver=0):
        monkeypatch.setattr(host_memory, "MEMINFO", tmp_path / "meminfo")
        sizes = {"MemTotal": 128 << 20, "MemFree": free, "MemAvailable": available}
        sizes["AnonPages"] = sizes["MemTotal"] - available - driver
        text = "".join(f"{name}: {size} kB\n" for name, size in sizes.items())
        host_memory.MEMINFO.write_text(text)

    return set_kibibytes


def run(folder, backend="tensorrt"):
    graph = open_backend(folder, backend, "wan22")[1].open("transformer")
    return graph.run({"hidden_states": X})["sample"].numpy()


def holds_weights(folder):
    return bundles.weight().tobytes() in (folder / "transformer.engine").read_bytes()


def flip_a_bit(path):
    data = bytearray(path.read_bytes())
    data[-9] ^= 1
    path.write_bytes(data)


def edit_record(folder, change):
    record = json.loads((folder / "transformer.engine.json").read_text())
    change(record)
    (folder / "transformer.engine.json").write_text(json.dumps(record))


def test_only_a_large_parts_weights_stay_outside_unless_asked(folder, builds, monkeypatch):
    assert not holds_weights(folder)
    bound = run(folder)
    assert builds(folder, *SMALL, "--embed-weights") and holds_weights(folder)
    np.testing.assert_array_equal(run(folder), bound)
    monkeypatch.setattr(planning, "LARGE_PART_BYTES", bundles.weight().nbytes + 1)
    assert not builds(folder, *SMALL)


def test_a_weight_that_tensorrt_computes_with_is_always_baked(cuda, tmp_path):
    folder = stand_ins.with_engines(bundles.write(tmp_path / "a"), tmp_path / "b", *SMALL)
    assert bundles.weight().T.tobytes() in (folder / "transformer.engine").read_bytes()
    np.testing.assert_array_equal(run(folder), run(folder, "reference"))


def test_an_engine_is_reused_until_what_it_holds_changes(folder, builds, tmp_path, monkeypatch):
    assert not builds(folder, *SMALL, "--allow-portable")
    assert not builds(shutil.copytree(folder, tmp_path / "copy"), *SMALL)
    assert builds(folder, *SMALL, "--size", "32x64")
    assert builds(folder, *SMALL)
    monkeypatch.setenv("THOR_TRT_TACTICS", "portable")
    assert builds(folder, *SMALL)


def test_new_bound_weights_need_no_build_and_new_baked_ones_do(folder, builds):
    before = run(folder)
    bundles.write(folder, plugin=True, seed=1)
    assert not builds(folder, *SMALL) and (run(folder) != before).any()
    np.testing.assert_array_equal(run(folder), run(folder, "reference"))
    assert builds(folder, *SMALL, "--embed-weights")
    bundles.write(folder, plugin=True, seed=2)
    with pytest.raises(Error, match=r"(?s)other weights.*--embed-weights"):
        run(folder)


def no_links(*_):
    raise OSError(errno.EPERM, os.strerror(errno.EPERM))


@pytest.mark.parametrize("link", [os.link, no_links])
def test_a_new_export_keeps_only_the_engines_that_match(folder, builds, link, monkeypatch):
    monkeypatch.setattr(os, "link", link)
    with staged(folder) as new:
        bundles.write(new, plugin=True, seed=1)
    np.testing.assert_array_equal(run(folder), run(folder, "reference"))
    with staged(folder) as new:
        bundles.write(new, plugin=True, features=64)
    assert not list(folder.glob("*.engine*"))


def test_an_engine_that_cannot_be_kept_stops_the_export(folder, builds, monkeypatch):
    def full_disk(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    before = run(folder)
    monkeypatch.setattr(os, "link", no_links)
    with pytest.raises(Error, match="No space left"), staged(folder) as new:
        bundles.write(new, plugin=True, seed=1)
        monkeypatch.setattr(shutil, "copyfile", full_disk)
    np.testing.assert_array_equal(run(folder), before)


def other_library(folder, patch):
    path = shutil.copy(library.find("plugins"), folder.parent / "other.so")
    path.write_bytes(path.read_bytes() + b"\0")
    patch.setattr(library, "find", lambda kind: path)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda f, _: flip_a_bit(f / "transformer.engine"), "is damaged"),
        (lambda f, _: (f / "transformer.engine").write_bytes(b""), "is damaged"),
        (lambda f, _: (f / "transformer.engine").unlink(), "cannot be read"),
        (lambda f, _: bundles.write(f, plugin=True, last_op="Sin"), "another graph"),
        (
            lambda _, patch: patch.setattr(tensorrt, "__version__", "10.13.3.9"),
            "TensorRT 10.16.2.10, and this machine has 10.13.3.9",
        ),
        (
            lambda _, patch: patch.setattr(
                gpu_driver, "first_gpu", lambda: gpu_driver.Gpu("Other (sm_90)", False)
            ),
            r"GPU Fake \(sm_110\), and this machine has Other",
        ),
        (other_library, "built with the plugin library"),
    ],
    ids=["bit", "truncated", "deleted", "graph", "TensorRT", "GPU", "library"],
)
def test_a_stale_engine_gives_a_command_that_mends_it(folder, builds, monkeypatch, spoil, message):
    spoil(folder, monkeypatch)
    with pytest.raises(Error, match=message) as caught:
        run(folder)
    words = shlex.split(str(caught.value).splitlines()[-1])
    assert words == ["python", "-m", "engines", "build", str(folder), *SMALL]
    assert builds(*words[4:])
    np.testing.assert_array_equal(run(folder), run(folder, "reference"))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda record: record.clear(), "has a damaged transformer.engine.json"),
        (lambda record: record.update(format_version=2), "format version 2"),
        (lambda record: record.update(profiles=[7]), "has a damaged"),
        (lambda record: record.update(machine=None), "has a damaged"),
        (lambda record: record.update(embeds_weights=True), "has the unknown tensor 'weight'"),
        (lambda record: record["profiles"].append(record["profiles"][0]), "1 profiles, not 2"),
        (
            lambda record: record["profiles"][0]["largest"].update(hidden_states=[1, 16, 9, 4, 8]),
            "other shapes of 'hidden_states'",
        ),
    ],
)
def test_a_wrong_record_is_refused(folder, change, message):
    edit_record(folder, change)
    with pytest.raises(Error, match=f"(?s){message}.*python -m engines build"):
        run(folder)


def test_auto_prefers_valid_engines_and_says_why_it_passes_over_others(folder, capsys):
    assert thor_trt.load(folder).backend == "tensorrt"
    assert "using the backend 'tensorrt'" in capsys.readouterr().err
    (folder / "transformer.engine.json").unlink()
    assert thor_trt.load(folder).backend != "tensorrt"
    assert "its origin is unknown. To build it" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("module", "advice"), [("tensorrt", "nvidia-jetpack"), ("cuda.bindings.runtime", "cuda-python")]
)
def test_a_missing_package_is_named(folder, monkeypatch, module, advice):
    monkeypatch.setitem(sys.modules, module, None)
    device.open_device.cache_clear()
    with pytest.raises(Error, match=advice):
        run(folder)


def test_the_file_cache_counts_as_available(folder, builds, memory, cuda, monkeypatch, caplog):
    monkeypatch.setattr(gpu_driver, "shares_host_memory", lambda: True)
    monkeypatch.setattr(cuda, "cudaMemGetInfo", lambda: (0, 1024, 1 << 37))
    memory(free=1, available=100 << 20)
    with caplog.at_level(logging.INFO):
        assert builds(folder, *SMALL, "--embed-weights") and run(folder).any()
    assert caplog.text.count("from the file cache") == 2


def test_memory_that_the_driver_may_keep_is_no_reason_to_refuse(memory, monkeypatch, caplog):
    monkeypatch.setattr(gpu_driver, "shares_host_memory", lambda: True)
    memory(free=10 << 20, available=10 << 20, driver=50 << 20)
    host_memory.require(45 << 30, "loading")
    assert "sudo sysctl -w vm.drop_caches=3" in caplog.text
    for size, held in (61 << 30, 0), (45 << 30, 20 << 30):
        with pytest.raises(Error, match="needs at least"):
            host_memory.require(size, "loading", held=held)


@pytest.mark.parametrize("shared", [False, True])
def test_cached_files_are_released_where_the_gpu_needs_their_memory(
    folder, builds, monkeypatch, tmp_path, shared
):
    def advise(descriptor, offset, size, advice):
        assert advice == os.POSIX_FADV_DONTNEED
        released.add(Path(f"/proc/self/fd/{descriptor}").resolve().name)

    released, blob = set(), tmp_path / "hub/models--a--b/blobs/checkpoint"
    blob.parent.mkdir(parents=True)
    blob.touch()
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(gpu_driver, "shares_host_memory", lambda: shared)
    monkeypatch.setattr(os, "posix_fadvise", advise)
    run(folder)
    assert released == ({"transformer.engine", "transformer.onnx.data"} if shared else set())
    released.clear()
    assert builds(folder, *SMALL, "--embed-weights")
    assert ({"transformer.onnx.data", "checkpoint"} <= released) == shared


def test_too_little_memory_is_refused_before_building_or_loading(
    folder, memory, cuda, monkeypatch, capsys
):
    before = bundles.contents(folder)
    memory(free=0, available=0)
    assert main(["build", str(folder), *SMALL, "--embed-weights"]) == 2
    assert "(MemAvailable). Close other programs, or build without" in capsys.readouterr().err
    assert bundles.contents(folder) == before
    with pytest.raises(Error, match="MemAvailable"):
        run(folder, "reference")
    assert run(folder).any()  # This GPU has memory of its own.
    cuda.capacity = 1000
    with pytest.raises(Error, match=r"loading transformer\.engine .* the GPU has"):
        run(folder)
    monkeypatch.setattr(gpu_driver, "shares_host_memory", lambda: True)
    with pytest.raises(Error, match=r"loading transformer\.engine .*MemAvailable"):
        run(folder)
