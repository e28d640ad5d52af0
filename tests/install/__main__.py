"""Installs thor-trt into a new environment outside the checkout, and uses it there.

THOR_TRT_ARCHS and TENSORRT_ROOT count as they do for any installation.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from tests.install import contents
from tests.install.contents import ROOT

DECODE = "import av; print(sum(1 for _ in av.open('fox.mp4').decode()))"
FIND = "from thor_trt import library; print(library.find('kernels').parent)"
SMALL_VIDEO = "--size", "64x32", "--frames", "5", "--steps", "2"


def run(folder, *command):
    """With nothing of the checkout, nor a developer's libraries, in reach."""
    print("+", *command, flush=True)
    hidden = "PYTHONPATH", "THOR_TRT_LIBRARY_DIR"
    variables = {name: value for name, value in os.environ.items() if name not in hidden}
    variables["THOR_TRT_CACHE_DIR"] = str(folder / "cache")
    done = subprocess.run(command, cwd=folder, env=variables, stdout=subprocess.PIPE, text=True)
    if done.returncode:
        sys.exit(f"{done.stdout}error: that command ended with status {done.returncode}.")
    return done.stdout


def requirement(route, folder, reused):
    if route == "git":
        return f"git+{ROOT.as_uri()}"
    options = []
    if reused:  # An isolated build has CUTLASS at a new path, and so compiles everything again.
        options = ["--no-isolation", f"--config-setting=build-dir={reused.absolute()}"]
    run(folder, sys.executable, "-m", "build", f"--{route}", *options, "--outdir=dist", ROOT)
    (path,) = (folder / "dist").iterdir()
    if route == "sdist":
        contents.check_sdist(path)
    else:
        contents.check_wheel(path, kernels=expects_kernels(path.name))
    return path


def expects_kernels(tag):
    """Where nothing was asked for, the machine decided, and the tag must say how."""
    return bool(os.environ.get("THOR_TRT_ARCHS", not tag.strip().endswith(("any", "any.whl"))))


def check_libraries(folder, python, doctor):
    (wheel,) = folder.glob("venv/lib/*/site-packages/thor_trt-*.dist-info/WHEEL")
    if not expects_kernels(wheel.read_text()):
        assert not (wheel.parents[1] / "thor_trt/lib").exists()
        return
    libraries = Path(run(folder, python, "-c", FIND).strip())
    assert libraries == wheel.parents[1] / "thor_trt/lib", libraries
    contents.check_libraries(libraries)
    if architectures := os.environ.get("THOR_TRT_ARCHS"):
        assert f"for {architectures.replace(';', ', ')}, build" in doctor


def use(folder):
    python, thor_trt = folder / "venv/bin/python", folder / "venv/bin/thor-trt"
    doctor = run(folder, thor_trt, "doctor")
    print(doctor)
    check_libraries(folder, python, doctor)
    for model in "wan22", "qwen3-next":
        run(folder, python, "-m", "export", model, "--no-build", "--out", model)
    run(folder, python, "-m", "engines", "build", "wan22", "--dry-run")
    run(folder, thor_trt, "generate", "wan22", "--prompt", "a fox", *SMALL_VIDEO, "-o", "fox.mp4")
    assert run(folder, python, "-c", DECODE) == "5\n"
    assert run(folder, thor_trt, "chat", "qwen3-next", "--prompt", "Hello").strip()


def main():
    parser = argparse.ArgumentParser("python -m tests.install", description=__doc__)
    parser.add_argument("route", choices=["wheel", "sdist", "git"], help="git takes HEAD")
    parser.add_argument(
        "--reuse", type=Path, metavar="DIR", help="build the wheel in this CMake build folder"
    )
    args, start = parser.parse_args(), time.monotonic()
    if args.reuse and args.route != "wheel":
        parser.error("--reuse is for the wheel; the other routes build from a copy.")
    with tempfile.TemporaryDirectory(prefix="thor-trt-") as name:
        folder = Path(name).resolve()
        package = requirement(args.route, folder, args.reuse)
        run(folder, sys.executable, "-m", "venv", "venv")
        pip = folder / "venv/bin/pip", "install", "--no-compile"
        run(folder, *pip, "--constraint", ROOT / "constraints.txt", package)
        use(folder)
    print(f"The {args.route} route works ({time.monotonic() - start:.0f} s).")


if __name__ == "__main__":
    main()
