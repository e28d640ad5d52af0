"""The corners of the op table that Wan's graphs do not reach, against onnxruntime."""

import numpy as np
import onnx
import onnxruntime
import pytest
import torch

from thor_trt import definitions
from thor_trt.runtime.eager.graph_runner import GraphRunner

generator = np.random.default_rng(0)


def floats(*shape):
    return generator.standard_normal(shape, np.float32)


def integers(values):
    return np.array(values, np.int64)


CASES = [
    ("Attention", [floats(1, 2, 3, 8)] * 3, {"is_causal": 1, "scale": 0.5}),
    ("Conv", [floats(1, 2, 3, 5, 6), floats(4, 2, 1, 2, 3)], {"pads": [0, 1, 2, 1, 0, 0]}),
    ("Div", [integers([7, -7]), integers(2)], {}),
    ("Div", [floats(3), floats(3)], {}),
    ("Expand", [floats(3, 1), integers([2, 1, 4])], {}),
    ("Gather", [floats(2, 3, 4), integers([[2, -1], [0, 1]])], {"axis": -2}),
    ("Gather", [integers([4, 5, 6]), integers(-1)], {}),
    ("Gelu", [floats(9)], {}),
    ("Gemm", [floats(3, 2), floats(3, 4), floats(4)], {"transA": 1, "alpha": 2.0, "beta": 0.5}),
    ("LayerNormalization", [floats(2, 3, 4), floats(3, 4)], {"axis": 1}),
    ("Range", [integers(1), integers(8), integers(3)], {}),
    ("Reshape", [floats(2, 3, 4), integers([0, -1])], {}),
    ("ScatterND", [floats(3, 2), integers([[0, 1], [2, 0]]), floats(2)], {"reduction": "add"}),
    ("Shape", [floats(2, 3, 4)], {"start": -2}),
    ("Slice", [floats(4, 5), integers([1, -4]), integers([2**63 - 1, -1])], {}),
    ("Slice", [floats(4, 5), integers([0]), integers([9]), integers([-1]), integers([2])], {}),
    ("Squeeze", [floats(1, 3, 1), integers([-1])], {}),
    ("Unsqueeze", [floats(2, 3), integers([-1, 1])], {}),
]


@pytest.mark.parametrize(("op", "operands", "attributes"), CASES, ids=[case[0] for case in CASES])
def test_an_op_equals_onnxruntimes(op, operands, attributes):
    constants = [onnx.numpy_helper.from_array(x, f"x{i}") for i, x in enumerate(operands)]
    node = onnx.helper.make_node(op, [x.name for x in constants], ["y"], **attributes)
    graph = onnx.helper.make_graph([node], op, [], [onnx.ValueInfoProto(name="y")], constants)
    opsets = [onnx.helper.make_opsetid("", 23)]
    model = onnx.helper.make_model(graph, opset_imports=opsets, ir_version=10)
    (expected,) = onnxruntime.InferenceSession(model.SerializeToString()).run(None, {})
    actual = GraphRunner(model, {}, definitions.run)({})["y"]
    torch.testing.assert_close(actual, torch.from_numpy(expected))
