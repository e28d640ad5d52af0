"""Builds the host code against the fake GPU, once for all tests and incrementally between runs."""

import fcntl
import functools
import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]


@functools.cache
def build(sanitize: bool = False) -> Path:
    folder = ROOT / "build" / ("host-sanitized" if sanitize else "host")
    folder.mkdir(parents=True, exist_ok=True)
    configure = [
        *("cmake", "-S", ROOT, "-B", folder, "-G", "Ninja", "-DCMAKE_BUILD_TYPE=Debug"),
        *("-DCMAKE_CXX_FLAGS_DEBUG=-Werror", "-DTHOR_TRT_FAKE_GPU=ON", "-DTHOR_TRT_TESTS=ON"),
        f"-DTHOR_TRT_SANITIZE={'ON' if sanitize else 'OFF'}",
    ]
    path = os.pathsep.join((str(Path(sys.executable).parent), os.environ["PATH"]))
    with (folder / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        for command in configure, ["cmake", "--build", folder]:
            done = subprocess.run(
                command, env={**os.environ, "PATH": path}, capture_output=True, text=True
            )
            assert done.returncode == 0, done.stdout + done.stderr
    return folder


def build_cublaslt(folder: Path) -> Path:
    """The stand-in for cuBLASLt, which the fake GPU loads from THOR_TRT_FAKE_CUBLASLT."""
    path, source = folder / "libcublasLt.so", ROOT / "tests/support/fake_gpu/cublaslt/library.cpp"
    subprocess.run(["c++", "-std=c++17", "-shared", "-fPIC", source, "-o", path], check=True)
    return path
