"""NVIDIA's own libraries, in child processes: they may abort, and their registry is global."""

import os
import subprocess
import sys
import textwrap
from importlib.util import find_spec

import pytest

from tests.support.host_build import ROOT

LEAN = "import tensorrt_lean_libs, tensorrt_lean_bindings as trt"
RTX = "import tensorrt_rtx_libs, tensorrt_rtx_bindings as trt"


def _needs(flavour):
    missing = not all(find_spec(f"tensorrt_{flavour}_{part}") for part in ("libs", "bindings"))
    return pytest.mark.skipif(missing, reason=f"needs tensorrt-{flavour}-cu13-libs and -bindings")


needs_lean, needs_rtx = _needs("lean"), _needs("rtx")


def environment(*paths, **variables):
    """For a child Python that finds the project, and `paths` before it."""
    paths = [*paths, ROOT, ROOT / "python", ROOT / "tests/support/startup"]
    paths += filter(None, [os.environ.get("PYTHONPATH")])
    variables["PYTHONPATH"] = os.pathsep.join(map(str, paths))
    return {**os.environ, **{name: str(value) for name, value in variables.items()}}


def python(prelude, code, *arguments, **variables):
    script = f"import sys\n{prelude}\n{textwrap.dedent(code)}"
    done = subprocess.run(
        [sys.executable, "-c", script, *map(str, arguments)],
        env=environment(**variables),
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done
