"""Each GPU is offered only code that was built for it."""

import collections
import os
import re
import subprocess
from importlib.metadata import PackageNotFoundError, distribution
from pathlib import Path

import pytest

from thor_trt import Error, contracts


@pytest.mark.parametrize("capability", [80, 89, 90, 100, 103, 110, 120, 121])
@pytest.mark.parametrize("op_type", contracts.OPS.values(), ids=contracts.OPS)
def test_only_hopper_gets_hoppers_tactic(host_node, monkeypatch, op_type, capability):
    monkeypatch.setenv("THOR_TRT_FAKE_CAPABILITY", str(capability))
    node = host_node(op_type())
    tuned = capability == 90 and len(node.tactics) > 1
    assert node.best_tactic().name.startswith("sm90" if tuned else "portable")


@pytest.mark.parametrize(
    ("setting", "chosen"), [("portable", "portable"), ("-sm90", "portable"), ("sm90", "sm90")]
)
def test_the_variable_forces_and_bans(host_node, monkeypatch, setting, chosen):
    monkeypatch.setenv("THOR_TRT_TACTICS", setting)
    assert host_node(contracts.FusedLinear()).best_tactic().name == chosen


@pytest.mark.parametrize(
    ("capability", "setting", "message"),
    [(110, "sm90", "needs compute capability 9.0"), (75, "", "8.0"), (90, "fast", "names 'fast'")],
)
def test_no_tactic_is_an_error(host_node, monkeypatch, capability, setting, message):
    monkeypatch.setenv("THOR_TRT_FAKE_CAPABILITY", str(capability))
    monkeypatch.setenv("THOR_TRT_TACTICS", setting)
    with pytest.raises(Error, match=message):
        host_node(contracts.FusedLinear()).best_tactic()


def test_every_portable_kernel_has_code_for_thor():
    if "THOR_TRT_TEST_THOR_BUILD" not in os.environ:
        pytest.skip("needs THOR_TRT_TEST_THOR_BUILD to name a build for 90a and 110a")
    try:
        tool = distribution("nvidia-cuda-cuobjdump").locate_file("nvidia/cu13/bin/cuobjdump")
    except PackageNotFoundError:
        pytest.skip("needs nvidia-cuda-cuobjdump")
    path = Path(os.environ["THOR_TRT_TEST_THOR_BUILD"], "libthor_trt_kernels.so")
    listing = subprocess.check_output([tool, "--dump-resource-usage", path], text=True)
    kernels = collections.defaultdict(set)
    for arch, body in re.findall(r"arch = (\w+)(.*?)(?=arch = |\Z)", listing, re.DOTALL):
        kernels[arch].update(re.findall(r"Function (\w+):", body))
    portable = {name for name in kernels["sm_90a"] if "sm90" not in name}
    assert portable and portable < kernels["sm_90a"]
    assert kernels["sm_110a"] == portable
