"""`--help` is quick because it imports only the standard library and our own light modules."""

import os
import pkgutil
import subprocess
import sys

import pytest

from export.__main__ import main as export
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


@pytest.mark.parametrize(
    ("model", "own", "foreign"),
    [("wan22", "--frames", "--max-context"), ("qwen3-next", "--max-context", "--size")],
)
def test_an_export_lists_only_its_own_models_sizes(model, own, foreign, capsys):
    with pytest.raises(SystemExit):
        export([model, "--help"])
    said = capsys.readouterr().out
    assert own in said and foreign not in said
