"""The cases of `python -m tests.plugins.isolation.sanitize`, which needs a GPU, stay complete."""

from tests.plugins.isolation.awkward_cases import AWKWARD
from tests.support import host_build
from thor_trt import contracts
from thor_trt.kernels import abi, native


def test_every_op_has_cases_and_the_library_takes_them():
    path, ops = host_build.build() / "libthor_trt_kernels.so", set()
    for make in AWKWARD.values():
        op, inputs = make()
        abi.Node(op, path).outputs([native.view(x) for x in inputs])
        ops.add(type(op).__name__)
    assert ops == set(contracts.OPS)
