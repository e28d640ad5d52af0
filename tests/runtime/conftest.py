import pytest

from tests.runtime import stand_ins


@pytest.fixture(scope="session")
def plugins(tmp_path_factory):
    return stand_ins.plugin_library(tmp_path_factory.mktemp("library"))


@pytest.fixture
def cuda(monkeypatch, plugins):
    """The fake CUDA runtime, under the stand-in TensorRT."""
    return stand_ins.install(monkeypatch, plugins)
