"""Each GPU is offered only code that was built for it."""

import pytest

from thor_trt import Error, contracts


@pytest.mark.parametrize("capability", [80, 89, 90, 100, 103, 110, 120, 121])
@pytest.mark.parametrize("op_type", contracts.OPS.values(), ids=contracts.OPS)
def test_a_gpu_gets_only_its_own_tactics(host_node, monkeypatch, op_type, capability):
    monkeypatch.setenv("THOR_TRT_FAKE_CAPABILITY", str(capability))
    node = host_node(op_type())
    standings = node.standings()
    runs = {one.tactic.name.split("_")[0] for one in standings if one.state != "unavailable"}
    assert runs - {"cublaslt"} == {"portable", f"sm{capability}"} & {
        tactic.name for tactic in node.tactics
    }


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
