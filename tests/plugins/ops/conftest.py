import pytest

from tests.plugins.ops.examples import EXAMPLES
from tests.support import host_build
from thor_trt.kernels.node import CheckedNode


@pytest.fixture(params=EXAMPLES.values(), ids=EXAMPLES)
def example(request):
    return request.param()


@pytest.fixture
def host_node(monkeypatch):
    """Makes nodes of the real host code, on a fake GPU."""
    monkeypatch.delenv("THOR_TRT_TACTICS", raising=False)
    path = host_build.build() / "libthor_trt_kernels.so"
    return lambda op: CheckedNode(op, path)
