import pytest
import torch

from tests.support import host_build
from thor_trt import library

_no_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs an NVIDIA GPU")


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    """Each test starts with no verdict."""
    monkeypatch.delenv("THOR_TRT_TACTICS", raising=False)
    monkeypatch.setenv("THOR_TRT_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def fake_thor(monkeypatch):
    monkeypatch.setenv("THOR_TRT_LIBRARY_DIR", str(host_build.build()))
    monkeypatch.setenv("THOR_TRT_FAKE_CAPABILITY", "110")


@pytest.fixture(params=["fake", pytest.param("real", marks=[pytest.mark.gpu, _no_gpu])])
def faults(request, monkeypatch):
    """Selects the libraries of the folder `faulty`. Call it with the tactics that are to exist."""
    built = host_build.build() if request.param == "fake" else library.find("kernels").parent
    if not (built / "faulty/libthor_trt_kernels.so").exists():
        pytest.skip("needs the CMake target thor_trt_kernels_faulty")
    monkeypatch.setenv("THOR_TRT_LIBRARY_DIR", str(built / "faulty"))

    def choose(*names):
        monkeypatch.setenv("THOR_TRT_FAULTS", ",".join(names))
        if any(name.startswith("stuck") for name in names):
            monkeypatch.setenv("THOR_TRT_CHECK_SECONDS", "3" if request.param == "fake" else "5")
        return built

    return choose
