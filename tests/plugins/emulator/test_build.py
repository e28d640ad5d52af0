"""The compiler command, and the device code's layouts. Neither needs a GPU."""

import ctypes
import re
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

from tests.support.emulator import __main__ as command
from tests.support.emulator.front_end import PTX, EmulatorError, call, tool
from tests.support.emulator.programs import cutlass_flags

SOURCE = r"""
#include <cuda_fp4.h>
#include "extra.h"
__global__ void kernel(unsigned* words, float2* pairs) {
  __shared__ unsigned address;
  asm volatile("tcgen05.alloc.cta_group::1.sync.aligned.b32 [%0], 32;" ::"l"(&address) : "memory");
  asm volatile("tcgen05.st.sync.aligned.16x64b.x1.b32 [%0+1], {%1};" ::"r"(address), "r"(*words));
  asm volatile(EXTRA);
  *words = __nv_cvt_float2_to_fp4x2(__ffma2_rn(pairs[0], pairs[1], pairs[2]), __NV_E2M1,
                                    cudaRoundNearest);
  asm("max.f32 %0, %0, %1, %2;" : "+f"(pairs->x) : "f"(pairs[1].x), "f"(pairs[2].x));
}
extern "C" void launch() { kernel<<<1, 32>>>(nullptr, nullptr); }
"""


@pytest.fixture
def nvcc():
    try:
        return tool("nvcc")
    except EmulatorError as error:
        pytest.skip(str(error))


@pytest.fixture
def compile_with(monkeypatch, capsys):
    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["emulator", *map(str, arguments)])
        return command.main(), capsys.readouterr().err

    return run


def test_a_source_becomes_an_object_for_hopper(tmp_path, nvcc, compile_with):
    source, header, output = (tmp_path / name for name in ("a b.cu", "extra.h", "a.o"))
    source.write_text(SOURCE)
    header.write_text('#define EXTRA "tcgen05.wait::st.sync.aligned;"')
    arguments = source, output, "-Xcompiler", "-fPIC"
    assert compile_with(*arguments) == (0, "")
    call(nvcc, "-shared", output, "-o", tmp_path / "a.so")
    assert ctypes.CDLL(tmp_path / "a.so").launch
    assert set(re.findall(rb"-arch (sm_\w+)", output.read_bytes())) == {b"sm_90a"}

    thor = tmp_path / "a.thor" / PTX
    translated = thor.stat().st_mtime_ns
    assert compile_with(*arguments, "--wait-seconds", 9) == (0, "")
    assert thor.stat().st_mtime_ns == translated

    # The rewriter has no rule for this one, so it is left for ptxas to refuse.
    header.write_text('#define EXTRA "{.reg .b32 a; st.bulk.weak.shared::cta [a], 8, 0;}"')
    status, error = compile_with(*arguments)
    assert status == 2 and "'st.bulk' requires .target" in error


@pytest.mark.skipif(not find_spec("cutlass_library"), reason="needs CUTLASS")
def test_layouts_and_numbers_are_cutes(tmp_path, nvcc):
    source = Path(__file__).with_name("against_cute.cpp")
    call(nvcc, *cutlass_flags(), "-w", source, "-o", tmp_path / "compare")
    tallies = re.findall(r"^check (\w+) [1-9]\d* (\d+)", call(tmp_path / "compare"), re.M)
    subjects = "matrices instructions accumulators scales registers numbers rounding"
    assert dict(tallies) == dict.fromkeys(subjects.split(), "0")
