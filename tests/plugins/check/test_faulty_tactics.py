"""Tactics that are broken on purpose never get past the gate, on the fake GPU or a real one."""

import dataclasses
import os
import subprocess

import pytest

from engines import preflight
from tests.support import trt_driver
from thor_trt import Error
from thor_trt.contracts import QkNormRope
from thor_trt.kernels import children, tactics
from thor_trt.kernels.node import CheckedNode

OP = QkNormRope(heads=1, key_offset=128)
SHAPES = [(1, 2, 3, 5, 256), (128,), (128,)]
PORTABLE = 1


def standings():
    return {x.tactic.name: x for x in CheckedNode(OP).standings() if x.state != "unavailable"}


def host(built, phase, lines):
    """Our TensorRT host, in a process of its own, as trtexec would be."""
    plugins = built / "faulty/libthor_trt_plugins.so"
    if not plugins.exists():
        pytest.skip("needs TensorRT's headers, and the CMake target thor_trt_plugins_faulty")
    command = [built / "trt_host", plugins, "QkNormRope", phase]
    text = "\n".join(map(str, lines))
    done = subprocess.run(command, input=text, capture_output=True, text=True, timeout=60)
    if done.returncode:
        raise trt_driver.Refused(done.stderr)
    return [line.split() for line in done.stdout.splitlines()], done.stderr


def build(built):
    fields = [trt_driver.Field.of(*item) for item in dataclasses.asdict(OP).items()]
    profile = " ".join([trt_driver.tensors(OP.inputs(), SHAPES)] * 3)
    lines, log = host(built, "build", ["seed 0", *fields, f"profile {profile}"])
    return [int(x) for key, *words in lines if key == "offered" for x in words], log, lines


def test_a_plain_build_checks_once_and_offers_only_the_right_tactic(faults, cache):
    built = faults("right", "too_large", "drops_tile", "overruns", "refuses", "stuck")
    offered, log, _ = build(built)
    found = standings()  # The kernel library reads what the plugin library stored.
    assert offered == [found["right"].tactic.number] and found["portable"].state == "spare"
    for name, reason in {
        "too_large": "of y is off by 0.0",
        "drops_tile": "row 1733 of y",
        "overruns": "wrote outside",
        "refuses": "too much shared memory",
        "stuck": "it gave no answer in",
    }.items():
        assert reason in found[name].reason and f"does without tactic {name}" in log

    written = {path: path.stat().st_mtime_ns for path in cache.rglob("QkNormRope.*")}
    assert len(written) == 6 and build(built)[0] == offered
    assert written == {path: path.stat().st_mtime_ns for path in cache.rglob("QkNormRope.*")}


@pytest.mark.parametrize("faults", ["fake"], indirect=True)
def test_a_hung_gpu_ends_the_build_and_the_next_does_without_the_tactic(faults, monkeypatch):
    built = faults("hangs_fake_gpu", "right")
    with monkeypatch.context() as impatient:
        impatient.setenv("THOR_TRT_CHECK_SECONDS", "1")
        with pytest.raises(trt_driver.Refused, match="hangs_fake_gpu left the GPU unusable"):
            build(built)
    assert standings()["right"].state == "unchecked"
    assert build(built)[0] == [standings()["right"].tactic.number]


def test_a_build_goes_on_where_no_verdict_can_be_stored(faults, cache):
    cache.write_text("a file")
    offered, log, _ = build(faults("too_large"))
    assert offered == [PORTABLE] and "set THOR_TRT_CACHE_DIR" in log


def test_nothing_is_checked_at_run_time(faults, cache):
    *_, lines = build(faults())
    saved = [" ".join(words) for words in lines if words[0] in ("field", "choice")]
    ends = trt_driver.tensors(OP.inputs(), SHAPES), trt_driver.tensors(OP.outputs(), SHAPES[:1])
    host(faults("crashes"), "run", [*saved, f'call 0 {" ".join(ends)} "-"'])
    assert not cache.exists()


def test_child_processes_outlive_a_crash_and_a_hang(faults, caplog, capsys):
    faults("right", "crashes", "stuck")
    preflight.check_tactics([OP], allow_portable=False)
    assert "QkNormRope runs on the right tactic" in capsys.readouterr().out
    assert "died (SIGKILL)" in caplog.text and "it gave no answer in" in caplog.text
    assert [x.state for x in standings().values()] == ["failed", "failed", "offered", "spare"]


def test_a_shortage_of_memory_bans_nothing(faults):
    faults("lacks_memory")
    with pytest.raises(Error, match=r"cannot check.*out of memory"):
        preflight.check_tactics([OP], allow_portable=True)
    assert standings()["lacks_memory"].state == "unchecked"


def test_the_build_stops_if_only_portable_is_left(faults, capsys):
    faults("too_large")
    with pytest.raises(Error, match=r"only the portable tactic is left.*--allow-portable"):
        preflight.check_tactics([OP], allow_portable=False)
    preflight.check_tactics([OP], allow_portable=True)
    assert "runs on the portable tactic" in capsys.readouterr().out


def test_a_child_that_hangs_while_it_is_timed_is_ended(faults, monkeypatch):
    faults("stuck_if_large")
    monkeypatch.setattr(children, "_STEPS", 0)
    monkeypatch.setattr(children, "_START_SECONDS", 4)
    started, start = [], children._start
    monkeypatch.setattr(children, "_start", lambda x: started.append(start(x)) or started[-1])
    (result,) = tactics.judge([(CheckedNode(OP), standings()["stuck_if_large"].tactic)], timed=True)
    assert result == children.Result(False, "its process gave no answer in 4 s")
    assert standings()["stuck_if_large"].state == "failed"
    with pytest.raises(ProcessLookupError):
        os.kill(started[0].pid, 0)
