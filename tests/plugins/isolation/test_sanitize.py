"""`sanitize` itself, on the fake GPU and against stand-ins for the driver and the toolkit."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.plugins.isolation import sanitize, toolkit
from tests.plugins.isolation.awkward_cases import AWKWARD
from tests.support import host_build
from thor_trt import Error, contracts
from thor_trt.kernels import abi, native

STAND_IN = Path(__file__).with_name("stand_in")
CLEAN = "case a at 0.0 s\nlaunched one\nfinished at 0.1 s\n========= ERROR SUMMARY: 0 errors\n"
RACE = "========= Race reported\n========= RACECHECK SUMMARY: 1 hazard displayed (1 error)\n"


def test_every_op_has_cases_and_the_library_takes_them():
    path, ops = host_build.build() / "libthor_trt_kernels.so", set()
    for make in AWKWARD.values():
        op, inputs = make()
        abi.Node(op, path).outputs([native.view(x) for x in inputs])
        ops.add(type(op).__name__)
    assert ops == set(contracts.OPS)


def test_the_command_replays_cases_and_finds_the_planted_faults(tmp_path):
    try:
        headers = toolkit.headers()
    except Error as error:
        pytest.skip(str(error))
    compile_driver = ["c++", "-shared", "-fPIC", "-I", headers, STAND_IN / "libcuda.cpp"]
    subprocess.run([*compile_driver, "-o", tmp_path / "libcuda.so.1"], check=True)
    environment = os.environ | {
        "LD_LIBRARY_PATH": str(tmp_path),
        "PATH": f"{STAND_IN}:{os.environ['PATH']}",
        "THOR_TRT_LIBRARY_DIR": str(host_build.build()),
    }
    command = [sys.executable, "-m", sanitize.__name__, "--logs", tmp_path, "GatedAttention"]
    done = subprocess.run(command, cwd=toolkit.ROOT, env=environment, capture_output=True)
    assert done.returncode == 0, done.stdout + done.stderr
    summary = b"1 of 1 tactics clean; 1 of 2 kernels launched; planted fault caught"
    assert done.stdout.count(summary) == 2
    log = (tmp_path / "memcheck-GatedAttention-portable.log").read_text()
    assert log.count("launched ") == 2 * log.count("case ") > 0  # Apart, and in place.


@pytest.mark.parametrize(
    ("log", "status", "planted", "kernels", "complaint"),
    [
        (CLEAN, 0, RACE, {"one"}, None),
        (CLEAN, 0, RACE, {"one", "two"}, "never launched: two"),
        (CLEAN, 0, CLEAN, {"one"}, "NOT CAUGHT"),
        (CLEAN + RACE, 0, RACE, {"one"}, "1 reports"),
        (CLEAN, None, RACE, {"one"}, "ran out of time (case a)"),
        (CLEAN, 1, RACE, {"one"}, "status 1"),
        (CLEAN.replace("finished", ""), 0, RACE, {"one"}, "status 0"),
        (CLEAN.replace("SUMMARY", ""), 0, RACE, {"one"}, "status 0"),
    ],
)
def test_only_a_clean_and_complete_run_passes(tmp_path, log, status, planted, kernels, complaint):
    outcomes = {}
    for name, text in {"real": log, "planted": planted}.items():
        (tmp_path / name).write_text(text)
        outcomes[name] = toolkit.read_log(tmp_path / name, status, seconds=1)
    passed, lines = sanitize.summarise("racecheck", outcomes, kernels, all_ops=True)
    assert passed == (complaint is None)
    assert passed or complaint in "\n".join(lines)
