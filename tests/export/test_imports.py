"""A library that cannot be imported is named, with its fix, before anything is downloaded."""

import sys
import tomllib

import pytest
from packaging.requirements import Requirement

from export import imports
from export.__main__ import main
from export.checkpoints import repository
from tests.support.exports import ROOT
from thor_trt import Error

WRAPPER = """
try:
    import stale_library.linalg
except Exception as error:
    raise ModuleNotFoundError("Could not import module 'Model'") from error
"""
COMMANDS = {"wan22": "WAN_TRACING", "qwen3-next": "QWEN_TRACING"}


@pytest.fixture
def system(tmp_path, monkeypatch):
    """Tracing imports a library that hides another's failure, as transformers does."""
    (tmp_path / "stale_library").mkdir()
    (tmp_path / "stale_library/__init__.py").touch()
    (tmp_path / "stale_library/linalg.py").write_text("from numpy import Inf")
    (tmp_path / "wrapping_library.py").write_text(WRAPPER)
    monkeypatch.syspath_prepend(tmp_path)
    for name in COMMANDS.values():
        monkeypatch.setattr(imports, name, ["wrapping_library"])

    def open_hub(*_):
        raise Error("the Hub was asked")

    monkeypatch.setattr(repository, "open_hub", open_hub)
    yield tmp_path
    sys.modules.pop("stale_library", None)


@pytest.mark.parametrize("command", COMMANDS)
def test_the_library_at_fault_is_named_before_the_hub_is_asked(system, command, capsys):
    arguments = [command, "--model", "someone/model", "--out", str(system / "out")]
    assert main(arguments) == 2
    message = capsys.readouterr().err
    assert message.startswith(f"error: stale_library, in {system}, cannot be imported (Import")
    assert "'Inf'" in message and "`pip install --upgrade stale_library`" in message

    assert main([*arguments, "--dry-run"]) == 2  # It does not wait for those imports.
    assert "the Hub was asked" in capsys.readouterr().err


def test_a_fault_outside_an_import_keeps_its_traceback():
    with pytest.raises(tomllib.TOMLDecodeError), imports.failures_explained():
        tomllib.loads("?")


def test_the_scipy_of_jetpack_does_not_satisfy_the_installation():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    (scipy,) = (x for x in map(Requirement, project["dependencies"]) if x.name == "scipy")
    assert "1.11.4" not in scipy.specifier and "1.12.0" not in scipy.specifier
