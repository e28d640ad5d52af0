"""The rewriter, on PTX written by hand. test_build.py has NVIDIA's tools accept its output."""

import re

import pytest

from tests.support.emulator.front_end import EmulatorError
from tests.support.emulator.rewrite import Options, rewrite

HEADER = ".version 9.0\n.target sm_110a\n.address_size 64\n"
WAIT = "mbarrier.try_wait.parity.shared::cta.b64 P1, [%r1+8], %r2, 1000;"


def kernel(body, bounds="", before="", after="", **options):
    text = f"{HEADER}{before}.visible .entry k()\n{bounds}\n{{\n{body}\nret;\n}}\n{after}"
    return rewrite(text, "", Options(**options))


def calls(text):
    """Each call's name and its arguments after the site."""
    found = re.findall(r"call (?:\S+, )?emulator_(\w+), \((.*)\);", text)
    return [(name, *arguments.split(", ")[1:]) for name, arguments in found]


def names(text):
    return [name for name, *_ in calls(text)]


def sites(text):
    arrays = re.findall(r"emulator_site\d+\[\] = \{(.*), 0\}", text)
    return [bytes(map(int, array.split(","))).decode() for array in arrays]


def test_hoppers_own_instructions_are_left_alone():
    body = "bar.sync 0;\nmax.f32 %f1, %f2, %f3;\n$L1: ld.shared.v2.b32 {%r1, %r2}, [%r3];"
    text = kernel(body + "\n// tcgen05.shift [%r1];\n/* tcgen05.shift [%r1]; */")
    assert body in text and ".target sm_90a" in text and not calls(text)


@pytest.mark.parametrize(
    "instruction",
    [
        "tcgen05.shift.cta_group::1.down [%r1]",
        "tcgen05.mma.sp.cta_group::1.kind::f16 [%r1], %rd1, %rd2, [%r2], %r3, p",
        "tcgen05.mma.ws.cta_group::1.kind::f16 [%r1], %rd1, %rd2, %r3, p",
        "tcgen05.mma.cta_group::1.kind::tf32 [%r1], %rd1, %rd2, %r3, p",
        "tcgen05.mma.cta_group::1.kind::f16 [%r1], %rd1, %rd2, %r3, p, 3",
        "tcgen05.mma.cta_group::1.kind::mxf4nvf4.block_scale.block32 [%r1], a, b, i, [s], [t], p",
        "tcgen05.ld.sync.aligned.32x32b.x1.pack::16b.b32 {%r1}, [%r2]",
        "tcgen05.cp.cta_group::1.128x256b [%r1], %rd1",
    ],
)
def test_an_unknown_form_is_an_error_with_its_line(instruction):
    with pytest.raises(EmulatorError, match=r"tcgen05\S+ at PTX line 8: .* is not emulated"):
        kernel(f"/*\n*/ {instruction};")


def test_other_targets_are_refused():
    with pytest.raises(EmulatorError, match="must be for sm_110a"):
        rewrite(HEADER.replace("110a", "100a"), "", Options())


def test_a_wait_inside_inline_assembly_is_bounded():
    text = kernel(f"{{.reg .pred P1; AGAIN: {WAIT} @!P1 bra AGAIN;}}", wait_seconds=1.5)
    assert "test_wait.parity.shared::cta.b64 P1, [%r1+8], %r2;" in text and "try_wait" not in text
    assert "@!P1 call emulator_blocked" in text
    assert names(text) == ["enter", "blocked", "leave"] and calls(text)[0][3] == "1500"


@pytest.mark.parametrize(("guard", "opposite"), [("%p1", "!%p1"), ("!%p1", "%p1")])
def test_a_guard_skips_the_whole_replacement(guard, opposite):
    text = kernel(f"@{guard} {WAIT}")
    assert re.search(rf"@{opposite} bra (\S+);.*test_wait.*emulator_blocked.*\1:", text, re.S)


def test_every_way_out_of_a_kernel_is_seen():
    assert names(kernel(f"{WAIT} @%p1 ret; @%p2 exit;")).count("leave") == 3


def test_a_kernel_gets_the_state_that_its_callees_need():
    function = ".func f()\n{\ntcgen05.wait::st.sync.aligned;\nret;\n}\n"
    assert names(kernel("call f;", before=function)) == ["wait", "enter", "leave"]
    assert names(kernel("", before=function)) == ["wait"]


def test_a_conversion_needs_no_state():
    assert names(kernel("cvt.rn.satfinite.e2m1x2.f32 byte, %f1, %f2;")) == ["to_e2m1x2"]


@pytest.mark.parametrize(
    ("bounds", "registers"),
    [
        (".maxntid 384, 1, 1\n.minnctapersm 1", "168"),
        (".maxntid 512\n.minnctapersm 1", "128"),
        (".reqntid 128, 2\n.minnctapersm 2", "128"),
        (".maxnreg 96", "96"),
    ],
)
def test_setmaxnreg_starts_from_the_launch_bounds(bounds, registers):
    assert calls(kernel("setmaxnreg.dec.sync.aligned.u32 40;", bounds))[0][2] == registers


def test_setmaxnreg_without_bounds_is_refused():
    with pytest.raises(EmulatorError, match="launch bounds"):
        kernel("setmaxnreg.dec.sync.aligned.u32 40;", ".maxntid 384")


def test_a_site_names_the_lines_that_it_was_inlined_from():
    body = f".loc 1 70 3\n.loc 2 9 1, function_name $L0, inlined_at 1 70 3\n{WAIT}"
    text = kernel(body, after='.file 1 "/a//gemm.cu"\n.file 2 "/b/barrier.h"\n')
    assert sites(text)[0].endswith("at PTX line 9 barrier.h:9 < gemm.cu:70")
    assert ".loc" not in text and ".file" not in text
