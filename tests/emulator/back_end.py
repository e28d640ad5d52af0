"""The quick half of a build: from the front end's files to an object that runs on Hopper."""

import functools
import tempfile
from collections.abc import Callable
from pathlib import Path

from tests.emulator.front_end import FATBIN, HOST_ASSEMBLY, PTX, call, tool
from tests.emulator.rewrite import Options, rewrite

DEVICE = Path(__file__).parent / "device"


@functools.cache
def _compile(source: str, *flags: str) -> bytes:
    with tempfile.TemporaryDirectory() as folder:
        output = Path(folder, "output")
        call(tool("nvcc"), "-std=c++20", "-O3", *flags, DEVICE / source, "-o", output)
        return output.read_bytes()


def runtime_ptx() -> str:
    return _compile("runtime.cu", "-arch=sm_90", "-rdc=true", "-ptx").decode()


def assemble(
    folder: Path, output: Path, options: Options, alter: Callable[[str], str] = str
) -> None:
    """`alter` may change Thor's PTX first, to plant a fault."""
    hopper = rewrite(alter((folder / PTX).read_text()), runtime_ptx(), options)
    output = output.resolve()
    kept_ptx = output.with_suffix(".hopper.ptx")
    kept_ptx.write_text(hopper)
    with tempfile.TemporaryDirectory() as scratch:
        Path(scratch, "maps.o").write_bytes(_compile("tensor_maps.cpp", "-Xcompiler=-fPIC", "-c"))
        run = functools.partial(call, cwd=scratch)
        # Whatever else is Blackwell's alone is refused here.
        run(tool("ptxas"), "-arch=sm_90a", kept_ptx, "-o", "cubin")
        run(tool("fatbinary"), f"--create={FATBIN}", "-64", "--image3=kind=elf,sm=90a,file=cubin")
        run("as", (folder / HOST_ASSEMBLY).resolve(), "-o", "host.o")
        hook = "cudaGetDriverEntryPointByVersion=emulator_driver_entry_point"
        run("objcopy", "--redefine-sym", hook, "host.o")
        run("ld", "-r", "host.o", "maps.o", "-o", output)
