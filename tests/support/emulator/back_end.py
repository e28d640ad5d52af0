"""The quick half of a build: from the front end's files to an object that runs on Hopper."""

import functools
import tempfile
from collections.abc import Callable
from pathlib import Path

from tests.support.emulator.front_end import FATBIN, HOST_ASSEMBLY, PTX, call, tool
from tests.support.emulator.rewrite import Options, rewrite

DEVICE = Path(__file__).parent / "device"
RUNTIME_REGISTERS = 96  # The emulator's functions fit in a block of 640 threads.
UNBOUNDED_REGISTERS = 128  # A kernel with no launch bounds can still have 512.


@functools.cache
def _compile(source: str, *flags: str) -> bytes:
    with tempfile.TemporaryDirectory() as folder:
        output = Path(folder, "output")
        call(tool("nvcc"), "-std=c++20", "-O3", *flags, DEVICE / source, "-o", output)
        return output.read_bytes()


def _runtime(form: str) -> bytes:
    target = "-gencode=arch=compute_90a,code=sm_90a" if form == "-cubin" else "-arch=sm_90"
    return _compile("runtime.cu", target, "-rdc=true", f"-maxrregcount={RUNTIME_REGISTERS}", form)


def assemble(
    folder: Path, output: Path, options: Options, alter: Callable[[str], str] = str
) -> None:
    """`alter` may change Thor's PTX first, to plant a fault."""
    output = output.resolve()
    hopper = output.with_suffix(".hopper.ptx")
    hopper.write_text(
        rewrite(alter((folder / PTX).read_text()), _runtime("-ptx").decode(), options)
    )
    with tempfile.TemporaryDirectory() as scratch:
        run = functools.partial(call, cwd=scratch)
        # Whatever else is Blackwell's alone is refused here.
        registers = f"-maxrregcount={UNBOUNDED_REGISTERS}"
        run(tool("ptxas"), "-arch=sm_90a", registers, "-c", hopper, "-o", "kernels.cubin")
        Path(scratch, "runtime.cubin").write_bytes(_runtime("-cubin"))
        run(tool("nvlink"), "-arch=sm_90a", "kernels.cubin", "runtime.cubin", "-o", "cubin")
        run(tool("fatbinary"), f"--create={FATBIN}", "-64", "--image3=kind=elf,sm=90a,file=cubin")
        run("as", (folder / HOST_ASSEMBLY).resolve(), "-o", "host.o")
        hook = "cudaGetDriverEntryPointByVersion=emulator_driver_entry_point"
        run("objcopy", "--redefine-sym", hook, "host.o")
        Path(scratch, "maps.o").write_bytes(_compile("tensor_maps.cpp", "-Xcompiler=-fPIC", "-c"))
        run("ld", "-r", "host.o", "maps.o", "-o", output)
