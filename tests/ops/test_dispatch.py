"""Each GPU is offered only code that was built for it."""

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
