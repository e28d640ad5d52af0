"""The slow half of a build: nvcc's own steps for sm_110a, short of assembling anything."""

import os
import re
import shlex
import shutil
import subprocess
from collections.abc import Sequence
from pathlib import Path

PTX = "thor.ptx"
HOST_ASSEMBLY = "host.s"
FATBIN = "hopper.fatbin"  # The host assembly includes this file, which is made later.
HEADERS = "headers.d"


class EmulatorError(Exception):
    """A source cannot be built for emulation."""


def tool(name: str) -> str:
    """A program of the CUDA toolkit."""
    toolkit = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda")) / "bin"
    found = shutil.which(name) or shutil.which(name, path=toolkit)
    if not found:
        raise EmulatorError(f"{name} is missing: install the CUDA 13 toolkit, or set CUDA_HOME")
    return found


def call(*command: object, **options) -> str:
    words = [str(word) for word in command]
    done = subprocess.run(words, capture_output=True, text=True, **options)
    if done.returncode:
        raise EmulatorError(f"{Path(words[0]).name} failed:\n{done.stdout}{done.stderr}")
    return done.stdout + done.stderr


def translate(source: Path, flags: Sequence[str], folder: Path) -> None:
    """Writes PTX, HOST_ASSEMBLY and HEADERS into `folder`."""
    steps = folder.resolve() / "steps"
    steps.mkdir(parents=True, exist_ok=True)
    nvcc = [tool("nvcc"), "-gencode=arch=compute_110a,code=sm_110a", "-lineinfo", *flags, source]
    plan = call(*nvcc, "--dryrun", "--keep", "--keep-dir", steps, "-c", "-o", steps / "host.o")
    environment = dict(os.environ)
    for step in re.findall(r"^#\$ (.*)", plan, re.M):
        if setting := re.fullmatch(r"(\w+)=(.*)", step):
            environment[setting[1]] = setting[2].strip()
            continue
        words = shlex.split(step.replace("$CICC_PATH", environment.get("CICC_PATH", "")))
        program = Path(words[0]).name
        if program == "fatbinary":
            _write_fatbin_stub(steps / f"{source.stem}.fatbin.c")
        elif str(steps / "host.o") in words:
            call(*words[:-1], folder / HOST_ASSEMBLY, "-S", env=environment)
        elif program not in ("ptxas", "rm"):
            on_device = "-E" in words and "-D__CUDA_ARCH__=1100" in words
            call(*words, *(("-MD", "-MF", folder / HEADERS) if on_device else ()), env=environment)
    (steps / f"{source.stem}.ptx").replace(folder / PTX)
    shutil.rmtree(steps)


def _write_fatbin_stub(path: Path) -> None:
    """Stands for fatbinary's C output, and leaves the bytes for the assembler to fetch."""
    path.write_text(rf"""
#include "fatbinary_section.h"
asm(".pushsection .nv_fatbin, \"a\"\n.balign 8\nfatbinData:\n.incbin \"{FATBIN}\"\n.popsection");
extern "C" const unsigned long long fatbinData[] __attribute__((visibility("hidden")));
static const __fatBinC_Wrapper_t __fatDeviceText
    __attribute__((aligned(8), section(FATBIN_CONTROL_SECTION_NAME))) = {{
        FATBINC_MAGIC, FATBINC_VERSION, fatbinData, 0}};
""")
