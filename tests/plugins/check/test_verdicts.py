"""What is stored about a tactic, and what the library makes of it."""

import ctypes
import shutil
from pathlib import Path

import pytest

from thor_trt import Error, library
from thor_trt.contracts import Fp8DualGemm
from thor_trt.kernels.node import CheckedNode

pytestmark = pytest.mark.usefixtures("fake_thor")


@pytest.fixture
def node():
    return CheckedNode(Fp8DualGemm())


def store(node, *passed):
    """Gives the first verdict's file."""
    tactics = [one.tactic for one in node.standings() if one.tactic.name.startswith("sm110")]
    for tactic, verdict in zip(tactics, passed, strict=True):
        node.store_verdict(tactic, verdict, "a reason\nin two lines, \N{DEGREE SIGN}")
    return Path(node.verdict_place()[1], "Fp8DualGemm.sm110")


def states(node):
    return [one.state for one in node.standings() if one.state != "unavailable"]


@pytest.fixture
def read_anew(cache, monkeypatch):
    """A process reads a verdict once, so this moves the files to where it has not looked."""
    return lambda: monkeypatch.setenv("THOR_TRT_CACHE_DIR", str(cache.rename(f"{cache}.moved")))


def test_without_a_verdict_nothing_runs_and_portable_does_not_stand_in(node):
    launches = ctypes.CDLL(library.find("kernels")).thor_trt_fake_launch_count
    before = launches()
    with pytest.raises(Error, match=r"sm110 has not been checked.*thor-trt selftest"):
        node.best_tactic()
    assert launches() == before


@pytest.mark.parametrize(
    ("passed", "expected", "best"),
    [
        ((False, True, True), ["failed", "offered", "offered", "spare"], "sm110_256x128"),
        ((False, False, False), ["failed", "failed", "failed", "offered"], "portable"),
    ],
)
def test_portable_is_offered_only_if_no_tuned_tactic_passed(
    node, read_anew, passed, expected, best
):
    store(node, *passed)
    read_anew()
    assert states(node) == expected and node.best_tactic().name == best


@pytest.mark.parametrize(
    ("setting", "best"),
    [("sm110", "sm110"), ("portable", "portable"), ("-sm110_256x128", "sm110_128x128")],
)
def test_the_variable_overrides_verdicts(node, monkeypatch, setting, best):
    store(node, False, True, True)
    monkeypatch.setenv("THOR_TRT_TACTICS", setting)
    assert node.best_tactic().name == best


def test_a_forced_tactic_needs_no_verdict(node, monkeypatch):
    monkeypatch.setenv("THOR_TRT_TACTICS", "sm110_128x128")
    assert node.best_tactic().name == "sm110_128x128"


def test_a_verdict_does_not_hold_for_another_driver(node, monkeypatch):
    path = store(node, True, True, True)
    monkeypatch.setenv("THOR_TRT_FAKE_DRIVER", "2")
    shutil.copytree(path.parent, node.verdict_place()[1])
    assert states(node)[:3] == ["unchecked"] * 3


DAMAGE = {
    "empty": lambda text: b"",
    "cut short": lambda text: text[:-1],
    "only a heading": lambda text: text[: text.index(b"passed")],
    "newer": lambda text: text.replace(b"format 1", b"format 2"),
    "another build": lambda text: text.replace(b"build ", b"build 0"),
    "another tactic": lambda text: text.replace(b"sm110", b"sm110_128x128"),
    "no verdict": lambda text: text.replace(b"passed", b"parsed"),
    "more lines": lambda text: text + b"failed: later\n",
    "huge": lambda text: text[:-1] + b"x" * 10**6 + b"\n",
    "binary": lambda text: bytes(range(256)),
}


@pytest.mark.parametrize("damage", DAMAGE.values(), ids=DAMAGE)
def test_a_damaged_verdict_counts_as_none(node, read_anew, damage):
    path = store(node, True, True, True)
    path.write_bytes(damage(path.read_bytes()))
    read_anew()
    assert states(node)[:3] == ["unchecked", "offered", "offered"]


def test_a_cache_that_cannot_be_written_is_named(node, cache):
    cache.write_text("a file")
    with pytest.raises(Error, match="set THOR_TRT_CACHE_DIR"):
        store(node, True, True, True)


def test_a_failed_write_leaves_no_draft(node):
    folder = Path(node.verdict_place()[1])
    (folder / "Fp8DualGemm.sm110").mkdir(parents=True)
    assert states(node)[0] == "unchecked"
    with pytest.raises(Error, match="cannot store"):
        store(node, True, True, True)
    assert [path.name for path in folder.iterdir()] == ["Fp8DualGemm.sm110"]
