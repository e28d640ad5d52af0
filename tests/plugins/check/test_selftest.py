"""`thor-trt selftest`."""

import mmap
import subprocess
import sys

import numpy as np
import pytest
import torch

from tests.engines import bundles
from tests.plugins.ops import harness
from tests.runtime import stand_ins
from tests.support import nvidia, trt_driver
from tests.support.gpu import needs_gpu
from thor_trt import Error, contracts, definitions
from thor_trt.cli import main
from thor_trt.kernels import children
from thor_trt.kernels.node import CheckedNode, HostTensor
from thor_trt.machine import description
from thor_trt.selftest import engine, models, report

# The command, for one op.
ONE_OP = """
import sys
from thor_trt import cli, contracts
contracts.OPS = {"QkNormRope": contracts.QkNormRope}
status = cli.main(["selftest", "--quick"])
assert "torch" not in sys.modules
sys.exit(status)
"""
CUDA_RUNTIME = """
import sys
from tests.support.fake_cuda import FakeCuda
sys.modules[__name__] = FakeCuda()
"""


def rows_of(text):
    lines = [line for line in text.splitlines() if line.startswith("| ")][2:]
    cells = [[cell.strip() for cell in line.split("|")[1:-1]] for line in lines]
    return {(op, tactic): rest for op, tactic, *rest in cells}


def selftest(*paths, **variables):
    environment = nvidia.environment(*paths, **variables)
    return subprocess.run(
        [sys.executable, "-c", ONE_OP], env=environment, capture_output=True, text=True
    )


def test_the_table_shows_a_wrong_tactic_and_its_verdict_holds(faults):
    faults("right", "too_large")
    done = selftest()
    rows = rows_of(done.stdout)
    assert done.returncode == 1 and "2 of 3 checks passed" in done.stdout, done.stderr
    assert rows["QkNormRope", "too_large"][1:3] == ["FAILED", ""]
    assert rows["QkNormRope", "right"][1] == "passed" and float(rows["QkNormRope", "right"][2]) > 0
    assert all(
        f"- {fact}: " in done.stdout for fact in ("JetPack", "Power mode", "GPU", "TensorRT")
    )
    assert CheckedNode(contracts.QkNormRope()).best_tactic().name == "right"


@pytest.mark.parametrize(
    ("fault", "status", "detail"),
    [
        ("zeros", 0, "built, saved, reloaded and run"),
        ("SIGSEGV", 1, "died (SIGSEGV)"),
        ("unloadable", 1, "cannot load"),
    ],
)
def test_an_engine_is_built_in_one_process_and_run_in_another(
    fake_thor, tmp_path, fault, status, detail
):
    (tmp_path / "cuda/bindings").mkdir(parents=True)
    for name, text in {
        "__init__": "",
        "bindings/__init__": "",
        "bindings/runtime": CUDA_RUNTIME,
    }.items():
        (tmp_path / f"cuda/{name}.py").write_text(text)
    version = f"{trt_driver.tensorrt_major()}.16.0"
    done = selftest(tmp_path, bundles.STAND_IN, STAND_IN=fault, STAND_IN_VERSION=version)
    assert done.returncode == status, done.stdout + done.stderr
    assert detail in rows_of(done.stdout)["QkNormRope", "TensorRT engine"][-1]


def test_a_miniature_that_fails_fails_the_self_test(fake_thor, monkeypatch, capsys):
    failure = "Wan miniature", "engines build", children.Result(False, "error: no Resize")
    monkeypatch.setattr(models, "check", lambda: [failure])
    monkeypatch.setattr(report, "_find_tensorrt", lambda: (True, "10.13"))
    for name in "_check_tactics", "_check_engines":
        monkeypatch.setattr(report, name, lambda nodes: [])
    assert main(["selftest"]) == 1
    assert rows_of(capsys.readouterr().out)[failure[:2]][1::3] == ["FAILED", "error: no Resize"]


def test_a_tensorrt_that_cannot_be_used_fails(fake_thor):
    done = selftest(bundles.STAND_IN, STAND_IN_VERSION="99.0.0")
    assert done.returncode == 1 and "- TensorRT: FAILED" in done.stdout


@pytest.mark.parametrize("kind", contracts.OPS.values(), ids=contracts.OPS)
def test_every_plugins_engine_is_compared_with_portable(fake_thor, monkeypatch, tmp_path, kind):
    monkeypatch.setenv("THOR_TRT_TACTICS", "portable")
    stand_ins.install(monkeypatch, stand_ins.plugin_library(tmp_path))
    node = CheckedNode(CheckedNode(kind()).cases()[0])
    engine.build(node, tmp_path / "engine")
    with pytest.raises(Error, match=r"off by|other bytes"):  # The fake GPU's kernels write zeros.
        engine.run(node, tmp_path / "engine")

    inputs = [
        torch.frombuffer(x.data, dtype=getattr(torch, x.dtype)).view(x.shape) for x in node.sample()
    ]
    outputs = [
        np.asarray(x.contiguous().view(torch.uint8)) for x in definitions.run(node.op, inputs)
    ]
    monkeypatch.setattr(
        node, "run_sample", lambda _: [HostTensor("", (), bytearray(x)) for x in outputs]
    )
    assert engine.run(node, tmp_path / "engine").endswith("error 0.0000")


def test_jetpack_and_the_power_mode_are_read(tmp_path, monkeypatch):
    for name, text in {"dpkg-query": "7.1-b112", "nvpmodel": "NV Power Mode: 120W\n1"}.items():
        (tmp_path / name).write_text(f"#!/bin/sh\necho '{text}'\n")
        (tmp_path / name).chmod(0o755)
    (tmp_path / "release").write_text("# R38 (release), REVISION: 4.0, GCID: 1\n")
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(description, "_TEGRA_RELEASE", tmp_path / "release")
    facts = description.describe()
    assert (facts["JetPack"], facts["Power mode"]) == ("7.1-b112, Jetson Linux 38.4.0", "120W")


def test_cublaslt_is_checked_in_the_copy_that_the_parent_has_loaded(tmp_path, monkeypatch):
    library = tmp_path / "two words/libcublasLt.so.13.1"
    library.parent.mkdir()
    library.write_text("mapped")
    monkeypatch.setattr(subprocess, "Popen", lambda *_, env, **__: env)
    with library.open() as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ):
        environment = children._start(children.Check("judge", "FusedLinear", "cublaslt"))
    assert str(library.parent) in environment["LD_LIBRARY_PATH"].split(":")


def test_a_bad_time_limit_is_named(fake_thor, monkeypatch, capsys):
    monkeypatch.setenv("THOR_TRT_CHECK_SECONDS", "soon")
    assert main(["selftest"]) == 2 and "THOR_TRT_CHECK_SECONDS" in capsys.readouterr().err


@needs_gpu
@pytest.mark.parametrize("kind", contracts.OPS.values(), ids=contracts.OPS)
def test_every_tactic_that_runs_here_passes_the_check(kind, monkeypatch):
    if harness.is_emulated():
        monkeypatch.setenv("THOR_TRT_CHECK_SECONDS", "120")
    node = CheckedNode(CheckedNode(kind()).cases()[0])
    for one in node.standings():
        if one.state != "unavailable":
            passed, detail = node.judge(one.tactic)
            assert passed, f"{one.tactic.name}: {detail}"
