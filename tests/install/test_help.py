"""`--help` is quick because it imports only the standard library and our own light modules."""

import os
import pkgutil
import subprocess
import sys

import pytest

from tests.support.host_build import ROOT
from thor_trt import cli

SUBCOMMANDS = [name for _, name, _ in pkgutil.iter_modules(cli.__path__) if name[0] != "_"]


@pytest.mark.parametrize(
    "command",
    [
        *("thor_trt", *(f"thor_trt {name}" for name in SUBCOMMANDS)),
        *("export", "export wan22", "export qwen3-next", "export verify"),
        *("engines", "engines build", "benchmarks"),
    ],
)
def test_help_needs_no_installed_package(command):
    done = subprocess.run(
        [sys.executable, "-S", "-m", *command.split(), "--help"],  # -S: no site-packages.
        env=os.environ | {"PYTHONPATH": f"{ROOT}{os.pathsep}{ROOT / 'python'}"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0 and done.stdout.startswith("usage:"), done.stderr
