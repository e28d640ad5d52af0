"""The core times an op's tactics once for each case. Each test here has a shape of its own."""

import ctypes

import pytest
import torch

from tests.plugins.ops.cases import linear_case
from tests.plugins.ops.fp8_dual_gemm_cases import dual_gemm_case
from tests.support import host_build
from thor_trt.kernels import native


@pytest.fixture
def tune(host_node, monkeypatch):
    """Gives the chosen tactic's name, and whether anything was launched to choose it."""
    launches = ctypes.CDLL(host_build.build() / "libthor_trt_kernels.so").thor_trt_fake_launch_count

    def run(case, fastest):
        monkeypatch.setenv("THOR_TRT_FAKE_FASTEST", fastest)
        op, inputs = case
        node, views = host_node(op), [native.view(x) for x in inputs]
        y = torch.empty(node.outputs(views)[0][1], dtype=torch.bfloat16)
        workspace = torch.empty(node.workspace_bytes(node.best_tactic(), views), dtype=torch.uint8)
        before = launches()
        tactic = node.fastest_tactic(
            views, [native.view(y)], workspace.data_ptr(), len(workspace), 0
        )
        return tactic.name, launches() > before

    return run


def test_the_winner_is_kept_for_similar_row_counts(tune):
    assert tune(dual_gemm_case((1, 40), 16, 8), "sm90_128x64") == ("sm90_128x64", True)
    assert tune(dual_gemm_case((2, 32), 16, 8), "sm90") == ("sm90_128x64", False)
    assert tune(dual_gemm_case((1, 65), 16, 8), "sm90_128x128") == ("sm90_128x128", True)


def test_nothing_is_timed_or_kept_during_a_capture(tune, monkeypatch):
    case = dual_gemm_case((1, 40), 16, 16)
    with monkeypatch.context() as capture:
        capture.setenv("THOR_TRT_FAKE_CAPTURE", "1")
        assert tune(case, "sm90_128x64") == ("sm90", False)
    assert tune(case, "sm90_128x64") == ("sm90_128x64", True)
    monkeypatch.setenv("THOR_TRT_FAKE_CAPTURE", "1")
    assert tune(case, "sm90") == ("sm90_128x64", False)


def test_a_banned_winner_is_not_taken(tune, monkeypatch):
    case = dual_gemm_case((1, 40), 16, 24)
    assert tune(case, "sm90_128x64") == ("sm90_128x64", True)
    monkeypatch.setenv("THOR_TRT_TACTICS", "-sm90_128x64")
    assert tune(case, "sm90_128x64") == ("sm90", True)


def test_a_lone_tactic_is_not_timed(tune, monkeypatch):
    monkeypatch.setenv("THOR_TRT_FAKE_CAPABILITY", "80")
    assert tune(dual_gemm_case((1, 40), 16, 32), "sm90") == ("portable", False)


def test_timing_never_changes_the_arithmetic(tune, monkeypatch):
    monkeypatch.setenv("THOR_TRT_TACTICS", "sm90,portable")
    assert tune(linear_case(weight_format="nvfp4"), "portable") == ("sm90", False)
