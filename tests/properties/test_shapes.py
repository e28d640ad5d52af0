"""Shape rules and workspaces, for every op, from one token to the largest sizes."""

import math
import re

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from tests.plugins.tensorrt.shapes import NODES, input_shapes
from tests.support import host_build
from thor_trt.contracts.video import VideoOp
from thor_trt.kernels import abi

every_node = pytest.mark.parametrize("op", NODES.values(), ids=NODES)
# A batch, frames, a height and a width. Tiny ones straddle the switch from GEMV to GEMM.
SIZES = st.tuples(*[st.integers(1, 3)] * 4) | st.tuples(
    st.integers(1, 4), st.integers(1, 32), st.integers(1, 48), st.integers(1, 80)
)
_UNBATCHED = re.compile("weight|scale|bias|table|gain|bound|router|a_log|kept_blocks")


def node_of(op):
    return abi.Node(op, host_build.build() / "libthor_trt_kernels.so")


def shapes_at(op, sizes):
    batch, *grid = sizes
    if isinstance(op, VideoOp):  # It has no batch.
        return input_shapes(op, grid)
    return {
        name: shape if _UNBATCHED.search(name) and len(shape) < 4 else (batch, *shape[1:])
        for name, shape in input_shapes(op, grid).items()
    }


def views(op, shapes):
    return [
        abi.view(0, dtype, shape, [math.prod(shape[axis + 1 :]) for axis in range(len(shape))])
        for dtype, shape in zip(op.inputs().values(), shapes.values(), strict=True)
    ]


@every_node
@settings(max_examples=20)
@given(sizes=SIZES)
def test_python_and_the_library_give_the_same_shapes(op, sizes):
    shapes = shapes_at(op, sizes)
    expected = zip(op.outputs().values(), op.output_shapes(shapes), strict=True)
    assert node_of(op).outputs(views(op, shapes)) == list(expected)


@every_node
@settings(max_examples=20)
@given(one=SIZES, other=SIZES)
@example(one=(1, 1, 1, 8), other=(1, 1, 1, 9))
@example(one=(1, 1, 1, 1), other=(1, 1, 1, 2))
@example(one=(1, 2, 64, 64), other=(1, 2, 64, 65))  # The experts' passes have 8192 tokens.
def test_a_workspace_covers_every_smaller_shape(op, one, other):
    """TensorRT sizes it once, at a profile's maximum."""
    node, smaller = node_of(op), tuple(map(min, one, other))
    chain = [views(op, shapes_at(op, x)) for x in (smaller, one, tuple(map(max, one, other)))]
    for tactic in node.tactics:
        sizes = [node.workspace_bytes(tactic, inputs) for inputs in chain]
        assert sizes == sorted(sizes), tactic.name
