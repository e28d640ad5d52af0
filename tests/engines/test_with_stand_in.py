"""`python -m engines build` on plugin graphs and with faults, against a stand-in for TensorRT."""

import json
import os
import shlex
import signal
import subprocess

import pytest

from tests.engines import bundles
from tests.support import nvidia, trt_driver

SMALL = "--size", "64x32", "--frames", "9"


@pytest.fixture
def libraries():
    folder = trt_driver.built_folder(sanitize=False)
    major = trt_driver.tensorrt_major()
    return {"THOR_TRT_LIBRARY_DIR": folder, "STAND_IN_VERSION": f"{major}.16.0"}


@pytest.fixture
def with_plugin(tmp_path):
    return bundles.write(tmp_path / "it's a $bundle", plugin=True)


def test_build_and_dry_run_tell_tensorrt_the_same(with_plugin, libraries):
    options = *SMALL, "--size", "32x64"
    done = bundles.build(with_plugin, *options, **libraries)
    assert done.returncode == 0, done.stderr
    assert "FusedLinear runs on the sm90 tactic" in done.stdout
    assert "All 1 plugin nodes are plugin layers" in done.stdout
    told = json.loads((with_plugin / "transformer.engine").read_bytes().partition(b"\n")[0])
    assert told["profiles"] == [
        {"hidden_states": [[1, 16, 1, 4, 8], [1, 16, 3, 4, 8], [1, 16, 3, 4, 8]]},
        {"hidden_states": [[1, 16, 1, 8, 4], [1, 16, 3, 8, 4], [1, 16, 3, 8, 4]]},
    ]
    assert told["flags"] == 1 << 1 and "fc_h_fusion=off" in told["switches"]

    before = bundles.contents(with_plugin)
    printed = bundles.build(with_plugin, *options, "--dry-run", **libraries).stdout
    assert bundles.contents(with_plugin) == before
    setting, program, *words = shlex.split(printed.rpartition(" && ")[2].removesuffix(")\n"))
    profiles = []
    for index, profile in enumerate(told["profiles"]):
        profiles.append(f"--profile={index}")
        for end, shape in zip(("min", "opt", "max"), profile["hidden_states"], strict=True):
            profiles.append(f"--{end}Shapes=hidden_states:{'x'.join(map(str, shape))}")
    assert setting == f"__LUNOWUD={told['switches']}" and program.endswith("trtexec")
    assert words == [
        f"--onnx={with_plugin}/transformer.onnx",
        f"--saveEngine={with_plugin}.trtexec/transformer.engine",
        "--stronglyTyped",
        *(f"--dynamicPlugins={path}" for path in told["libraries"]),
        f"--maxAuxStreams={told['aux_streams']}",
        *profiles,
        f"--memPoolSize=workspace:{told['workspace'] >> 20}",
        f"--avgTiming={told['timing_iterations']}",
        f"--timingCacheFile={with_plugin}.trtexec/timing.cache",
        f"--profilingVerbosity={told['verbosity']}",
    ]


def test_thor_checks_its_tactics_first_and_follows_their_verdicts(with_plugin, libraries, tmp_path):
    thor = {**libraries, "THOR_TRT_FAKE_CAPABILITY": 110, "THOR_TRT_CACHE_DIR": tmp_path / "cache"}
    done = bundles.build(with_plugin, *SMALL, **thor)
    assert done.returncode == 0 and "against `portable`" in done.stderr
    assert "FusedLinear runs on the fastest of sm110, " in done.stdout

    (verdict,) = tmp_path.rglob("FusedLinear.sm110")
    verdict.write_text(verdict.read_text().replace("passed", "failed"))
    assert "fastest of sm110_256x128, " in bundles.build(with_plugin, *SMALL, **thor).stdout
    assert "up to date" in bundles.build(with_plugin, *SMALL, **thor).stdout


def test_portable_alone_needs_allow_portable(with_plugin, libraries):
    ampere = {**libraries, "THOR_TRT_FAKE_CAPABILITY": 80}
    assert "--allow-portable" in bundles.error_of(bundles.build(with_plugin, *SMALL, **ampere))
    assert not (with_plugin / "transformer.engine").exists()
    done = bundles.build(with_plugin, *SMALL, "--allow-portable", **ampere)
    assert done.returncode == 0 and "runs on the portable tactic" in done.stdout


def test_engine_without_its_plugin_layer_is_not_kept(with_plugin, libraries):
    done = bundles.build(with_plugin, *SMALL, STAND_IN="own-op", **libraries)
    assert "plugin layers of only 0 of the 1 plugin nodes" in bundles.error_of(done)
    assert not (with_plugin / "transformer.engine").exists()


def test_an_inspectors_report_in_another_form_costs_no_engine(with_plugin, libraries):
    done = bundles.build(with_plugin, *SMALL, STAND_IN="other-report", **libraries)
    assert done.returncode == 0 and "does not list 1 of the 1 plugin layers" in done.stderr
    assert "All 1" not in done.stdout and (with_plugin / "transformer.engine").exists()


def test_library_for_another_major_version_is_refused(with_plugin, libraries):
    done = bundles.build(with_plugin, **{**libraries, "STAND_IN_VERSION": "99.0.0"})
    assert "TensorRT 99 is installed" in bundles.error_of(done)


def test_missing_library_is_named(with_plugin, tmp_path):
    done = bundles.build(with_plugin, THOR_TRT_LIBRARY_DIR=tmp_path)
    assert "libthor_trt_plugins.so" in bundles.error_of(done)


def test_timing_cache_is_carried_on_unless_tensorrt_rejects_it(tmp_path):
    cache = bundles.write(tmp_path) / "timing.cache"
    cache.write_bytes(b"from another GPU")
    assert "starting anew" in bundles.build(tmp_path, *SMALL).stdout
    assert "starting anew" not in bundles.build(tmp_path, *SMALL, "--size", "32x32").stdout
    assert cache.read_bytes() == b"++"  # The stand-in adds one for each build.


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("SIGSEGV", "crashed (SIGSEGV)"),
        ("SIGKILL", "memory ran out"),
        ("refuse", "refused the graph"),
        ("bad-profile", "refused the shapes of 64x32"),
        ("no-gpu", "needs a GPU"),
        ("file-too-large", "File too large"),
    ],
)
def test_failed_build_is_reported_and_changes_no_file(fault, message, tmp_path):
    (bundles.write(tmp_path) / "transformer.engine").write_text("an earlier engine")
    before = bundles.contents(tmp_path)
    assert message in bundles.error_of(bundles.build(tmp_path, *SMALL, STAND_IN=fault))
    assert bundles.contents(tmp_path) == before


def test_termination_ends_the_builder_and_leaves_no_file(tmp_path):
    before = bundles.contents(bundles.write(tmp_path))
    environment = nvidia.environment(bundles.STAND_IN, STAND_IN="hang")
    with subprocess.Popen(
        bundles.command(tmp_path, *SMALL), env=environment, stdout=subprocess.PIPE, text=True
    ) as parent:
        child = next(int(line.split()[1]) for line in parent.stdout if line.startswith("hanging"))
        parent.send_signal(signal.SIGTERM)
        assert parent.wait(timeout=30) == 130
    with pytest.raises(ProcessLookupError):
        os.kill(child, 0)
    assert bundles.contents(tmp_path) == before


@pytest.mark.parametrize("lines_read", [0, 1])  # The parent meets the closed pipe, or the builder.
def test_a_reader_that_leaves_is_not_a_failed_build(tmp_path, lines_read):
    (bundles.write(tmp_path) / "timing.cache").write_bytes(b"makes the builder print")
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    environment = nvidia.environment(bundles.STAND_IN)
    with subprocess.Popen(bundles.command(tmp_path, *SMALL), env=environment, **pipes) as parent:
        for _ in range(lines_read):
            parent.stdout.readline()
        parent.stdout.close()
        assert b"error" not in parent.stderr.read().lower()
        assert parent.wait(timeout=30) == 141


def test_old_tensorrt_is_refused(tmp_path):
    done = bundles.build(bundles.write(tmp_path), STAND_IN_VERSION="10.3.0")
    assert "10.3.0 is too old" in bundles.error_of(done)


def test_neither_process_imports_torch_or_diffusers(with_plugin, libraries):
    done = bundles.build(with_plugin, *SMALL, PYTHONPROFILEIMPORTTIME=1, **libraries)
    imported = [line.rpartition("|")[2].strip() for line in done.stderr.splitlines()]
    assert done.returncode == 0 and imported.count("engines.job") == 2
    assert not {"torch", "diffusers"} & set(imported)
