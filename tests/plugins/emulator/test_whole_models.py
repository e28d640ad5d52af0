"""Both whole miniatures pass `verify` on Thor's tactics: emulated, or on a Thor itself."""

from collections import defaultdict

import pytest

from export.__main__ import main
from tests.plugins.ops import harness
from tests.support import exports, qwen_models
from tests.support.gpu import needs_gpu
from thor_trt.kernels import abi

NVFP4 = ("--precision", "nvfp4")


@pytest.fixture
def launched(monkeypatch):
    """By op that has a tactic for Thor, the names of the tactics that it launched."""
    harness.require_gpu_for("sm110")
    monkeypatch.setenv("THOR_TRT_TACTICS", "-cublaslt")  # It may win on a real Thor.
    monkeypatch.setenv("THOR_TRT_CHECK_SECONDS", "120")  # Emulation is slow.
    names, launch = defaultdict(set), abi.Node.launch

    def noting(node, tactic, *arguments):
        if any(offered.name.startswith("sm110") for offered in node.tactics):
            names[type(node.op).__name__].add(tactic.name)
        return launch(node, tactic, *arguments)

    monkeypatch.setattr(abi.Node, "launch", noting)
    return names


def verify(bundle, checkpoint, launched, some_ops):
    assert main(["verify", str(bundle), "--model", str(checkpoint), "--backend", "cuda"]) == 0
    assert launched.keys() >= some_ops
    for op, tactics in launched.items():
        assert all(name.startswith("sm110") for name in tactics), f"{op} ran {tactics}"


@needs_gpu
def test_wan(launched):
    ops = {"FusedLinear", "Nvfp4SplitNFfn"}
    verify(exports.bundle("t2v", *NVFP4), exports.checkpoint("t2v"), launched, ops)
    assert any("Attention" in op for op in launched)


@needs_gpu
def test_qwen(launched):
    ops = {"FusedLinear", "FusedMoe"}
    verify(qwen_models.bundle("next", *NVFP4), qwen_models.checkpoint("next"), launched, ops)
