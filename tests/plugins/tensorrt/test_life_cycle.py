"""The adapter from creation to enqueue, driven by our own host under ASan with the fake GPU."""

import dataclasses
import struct

import pytest

from tests.plugins.tensorrt.shapes import NODES, input_shapes, profile
from tests.support import host_build, trt_driver
from tests.support.trt_driver import Field, Host, Refused
from thor_trt import contracts
from thor_trt.kernels import abi

PORTABLE = 1
FFN = NODES["ffn"]
every_node = pytest.mark.parametrize("op", NODES.values(), ids=NODES)


def host(**environment):
    return Host(trt_driver.built_folder(), **environment)


def all_tactics(op):
    """Best first. Every op has `portable`, and it comes last."""
    return abi.Node(op, host_build.build() / "libthor_trt_kernels.so").tactics


@pytest.fixture
def plan():
    return host().build(FFN, [profile(FFN)])


def test_every_op_has_a_node_here():
    assert {type(op) for op in NODES.values()} == set(contracts.OPS.values())


@every_node
@pytest.mark.parametrize(("seed", "capability"), [(0, "90"), (1, "110")], ids=["hopper", "thor"])
def test_tactic_from_the_optimum_runs_the_ends_of_each_profile(op, seed, capability):
    gpu = host(THOR_TRT_FAKE_CAPABILITY=capability)
    profiles = [profile(op), profile(op, (1, 7, 2), (1, 7, 2), (2, 12, 3))]
    plan = gpu.build(op, profiles, seed=seed)

    assert plan.facts["outputs"] == [
        [trt_driver.tensors(op.outputs(), op.output_shapes(shapes))]
        for p in profiles
        for shapes in p
    ]
    names = (f"sm{capability}", *(["cublaslt"] if capability == "110" else []))
    tuned = [tactic.number for tactic in all_tactics(op) if tactic.name.startswith(names)]
    assert len(plan.choices) == 2
    assert all(chosen in (tuned or [PORTABLE]) for chosen, _ in plan.choices)
    for index, (smallest, _, largest) in enumerate(profiles):
        facts = gpu.run(plan, [smallest, largest], profile=index)
        assert all(int(count) > 0 for (count,) in facts["launches"])
        assert facts["saved_again"] == [["1"], ["1"]]


@every_node
def test_creator_and_saved_attributes_agree_with_the_contract(op):
    plan = host().build(op, [profile(op)])
    attributes = dataclasses.asdict(op)
    assert plan.facts["creator"] == [[contracts.PLUGIN_VERSION, contracts.DOMAIN, *attributes]]
    text = plan.fields["attributes"].data.rstrip(b"\0").decode()
    saved = dict(item.split("=") for item in text.split(";") if item)
    assert {k: type(v)(saved[k]) for k, v in attributes.items()} == pytest.approx(attributes)


@every_node
@pytest.mark.parametrize("capability", ["90", "110"])
def test_workspace_serves_every_offered_tactic(op, capability):
    tactics = [x for x in all_tactics(op) if x.name.startswith((f"sm{capability}", "portable"))]
    names = ",".join(tactic.name for tactic in tactics)
    gpu = host(THOR_TRT_FAKE_CAPABILITY=capability, THOR_TRT_TACTICS=names)
    plan = gpu.build(op, [profile(op)])
    assert plan.facts["offered"] == [[str(tactic.number) for tactic in tactics]]
    for tactic in tactics:
        plan.choices = [(tactic.number, plan.choices[0][1])]
        assert gpu.run(plan, [profile(op)[2]])["launches"] != [["0"]]


def test_host_notices_a_workspace_overrun(plan):
    plan.choices = [(tactic, size // 2) for tactic, size in plan.choices]
    with pytest.raises(AssertionError, match="AddressSanitizer"):
        host(ASAN_OPTIONS="symbolize=0").run(plan, [profile(FFN)[2]])


@every_node
def test_no_rows_and_null_pointers_launch_nothing(op):
    plan = host().build(op, [profile(op)])
    empty = [input_shapes(op, (1, 0, 4))]
    if "positions" in op.inputs():  # It would still have to hand its state on.
        with pytest.raises(Refused, match="at least 1 token"):
            host().run(plan, empty)
    else:
        assert host().run(plan, empty)["launches"] == [["0"]]


def test_a_thousand_shape_changes_allocate_nothing(plan):
    ((by_creation, by_shape_changes),) = host().run(plan, [profile(FFN)[1]])["allocations"]
    assert int(by_creation) > 10  # So the count does see into the library.
    assert int(by_shape_changes) == 0


def test_tactic_zero_is_the_one_from_build_time(plan):
    plan.choices = [(0, plan.choices[0][1])]
    assert host().run(plan, [profile(FFN)[2]])["launches"] != [["0"]]
    with pytest.raises(Refused, match="tactic sm90 cannot run on this GPU"):
        host(THOR_TRT_FAKE_CAPABILITY="110").run(plan, [profile(FFN)[2]])


def test_timing_cache_id_follows_attributes_offer_and_library_but_not_shapes(plan):
    def cache_id(op, largest=(3, 9, 11), **environment):
        return host(**environment).build(op, [profile(op, largest=largest)]).facts["cache_id"]

    assert cache_id(FFN, largest=(4, 9, 11)) == plan.facts["cache_id"]
    assert cache_id(dataclasses.replace(FFN, shards=2)) != plan.facts["cache_id"]
    assert cache_id(FFN, THOR_TRT_TACTICS="-sm90") != plan.facts["cache_id"]
    assert plan.fields["library_build"].data[:-1].decode() in plan.facts["cache_id"][0][0]


def test_absent_attributes_keep_their_defaults(plan):
    empty = Field("shards", trt_driver.INT32, 0, b"")
    assert host().build(FFN, [profile(FFN)], fields=[empty]).fields == plan.fields


def test_string_without_a_final_nul_is_read_whole():
    op = contracts.FusedLinear("fp8")
    plan = host().build(
        op, [profile(op)], fields=[Field("weight_format", trt_driver.CHAR, 3, b"fp8")]
    )
    assert b"weight_format=fp8;" in plan.fields["attributes"].data


@pytest.mark.parametrize(
    ("field", "reason"),
    [
        (Field.of("weight_format", "int4"), "int4"),
        (Field.of("shards", "two"), "shards"),
        (Field.of("colour", 1), "colour"),
        (Field("shards", trt_driver.INT32, 2, bytes(8)), "shards has 2 values"),
        (Field("shards", 0, 1, bytes(2)), "shards must be a 32-bit integer"),
    ],
)
def test_bad_attribute_is_refused_with_the_layer_and_the_reason(field, reason):
    op = contracts.FusedLinear()
    with pytest.raises(Refused, match=f"logger: .*layer under test.*{reason}.*\n.*createPlugin"):
        host().build(op, [profile(op)], fields=[field])


@pytest.mark.parametrize(
    ("ports", "reason"),
    [
        ({**FFN.inputs(), "x": "float16"}, "x must be bfloat16"),
        ({**FFN.inputs(), "up_weight": "uint8"}, "up_weight must be int8"),
        (dict(list(FFN.inputs().items())[:-1]), "has 12 inputs and 1 outputs, not 11"),
    ],
)
def test_bad_inputs_are_refused_while_parsing(ports, reason):
    with pytest.raises(Refused, match=f"{reason}.*\n.*getOutputDataTypes"):
        host().build(FFN, [profile(FFN)], ports=ports)


@pytest.mark.parametrize(("point", "shape"), [(0, (1, 1, 1, 1, 128)), (2, (1, 3, 9, 11, 512))])
def test_unsupported_shape_at_either_end_fails_the_build(point, shape):
    shapes = profile(FFN)
    shapes[point]["x"] = shape
    with pytest.raises(Refused, match=r"up_weight.*\n.*configurePlugin"):
        host().build(FFN, [shapes])


def test_scalar_input_fails_the_build():
    with pytest.raises(Refused, match=r"x must have at least one axis\n.*getOutputShapes"):
        host().build(FFN, [[{**shapes, "x": ()} for shapes in profile(FFN)]])


def test_build_with_no_usable_tactic_fails():
    with pytest.raises(Refused, match="no tactic runs on this GPU"):
        host(THOR_TRT_FAKE_CAPABILITY="75").build(FFN, [profile(FFN)])


def test_library_that_needs_more_than_one_profile_was_granted_refuses():
    small, large = profile(FFN), profile(FFN, largest=(9, 9, 11))
    plan = host().build(FFN, [small, large])
    granted = plan.choices[0][1]
    field = plan.fields["workspace_grants"]
    less = field.data.replace(struct.pack("q", granted), struct.pack("q", granted - 1))
    plan.fields[field.name] = dataclasses.replace(field, data=less)
    with pytest.raises(Refused, match=f"needs {granted} bytes .* build the engine again"):
        host().run(plan, [small[2]])
    assert host().run(plan, [large[2]], profile=1)["launches"] != [["0"]]


@pytest.mark.parametrize("sized", [0, 1])
def test_plugin_saved_before_its_profile_was_sized_runs_on_the_same_library_alone(sized):
    small, large = profile(FFN), profile(FFN, largest=(9, 9, 11))
    plan = host().build(FFN, [small, large], save_after=sized)
    assert host().run(plan, [large[2]], profile=1)["launches"] != [["0"]]
    plan.fields["library_build"] = Field.of("library_build", "another")
    with pytest.raises(Refused, match="another build of the library"):
        host().run(plan, [large[2]], profile=1)


def test_another_build_of_the_library_runs_what_the_recorded_workspace_allows(plan):
    plan.fields["library_build"] = Field.of("library_build", "another")
    assert host().run(plan, [profile(FFN)[2]])["launches"] != [["0"]]


def test_workspace_asked_for_at_run_time_is_the_engines_and_needs_no_verdict(tmp_path):
    def thor(cache):
        return host(THOR_TRT_FAKE_CAPABILITY="110", THOR_TRT_CACHE_DIR=str(tmp_path / cache))

    plan = thor("builder").build(FFN, [profile(FFN)])
    facts = thor("empty").run(plan, [profile(FFN)[0]], ask_workspace=True)
    assert facts["workspace"] == [[str(plan.choices[0][1])]]


def test_unknown_tactic_is_refused(plan):
    plan.choices = [(99, plan.choices[0][1])]
    with pytest.raises(Refused, match=r"no tactic 99.*\n.*setTactic"):
        host().run(plan, [profile(FFN)[0]])


def test_other_format_version_is_refused(plan):
    assert plan.fields["format_version"] == Field.of("format_version", 1)
    plan.fields["format_version"] = Field.of("format_version", 2)
    with pytest.raises(Refused, match="format 2 and this library reads format 1"):
        host().run(plan, [profile(FFN)[0]])


def test_missing_or_truncated_saved_fields_are_refused(plan):
    grants = plan.fields["workspace_grants"]
    cuts = [Field(grants.name, trt_driver.BYTES, n, grants.data[:n]) for n in (3, 8, 21, 64)]
    damaged = [{**plan.fields, cut.name: cut} for cut in cuts]
    damaged += [{k: v for k, v in plan.fields.items() if k != name} for name in plan.fields]
    for fields in damaged:
        with pytest.raises(Refused, match="damaged; build the engine again"):
            host().run(dataclasses.replace(plan, fields=fields), [profile(FFN)[0]])
