"""The weights that a caller may overwrite once a graph is loaded. An engine takes them as inputs.

Some may also grow along their first axis, so that they take no memory until they are used.
"""

from __future__ import annotations

from collections.abc import Iterable

import onnx
from onnx import helper

from thor_trt.models.description import Profile

_MOST_ROWS = "adjustable_rows"


def mark(tensor: onnx.TensorProto, most_rows: int = 0) -> onnx.TensorProto:
    tensor.metadata_props.add(key=_MOST_ROWS, value=str(max(most_rows, tensor.dims[0])))
    return tensor


def most_rows(values: Iterable[onnx.TensorProto | onnx.ValueInfoProto]) -> dict[str, int]:
    """Of those that are adjustable, by name."""
    marks = ((x.name, entry) for x in values for entry in x.metadata_props)
    return {name: int(entry.value) for name, entry in marks if entry.key == _MOST_ROWS}


def as_input(tensor: onnx.TensorProto) -> onnx.ValueInfoProto:
    most = most_rows([tensor]).get(tensor.name)
    if most in (None, *tensor.dims[:1]):
        return helper.make_tensor_value_info(tensor.name, tensor.data_type, tensor.dims)
    shape = [f"{tensor.name}.rows", *tensor.dims[1:]]
    value = helper.make_tensor_value_info(tensor.name, tensor.data_type, shape)
    value.metadata_props.extend(tensor.metadata_props)
    return value


def growth(engine_graph: onnx.GraphProto) -> Profile:
    """The range of the inputs that `as_input` let grow. Each of an engine's profiles needs it."""
    most = most_rows(engine_graph.input)
    rest = {
        x.name: [size.dim_value for size in x.type.tensor_type.shape.dim[1:]]
        for x in engine_graph.input
        if x.name in most
    }
    smallest = {name: (1, *sizes) for name, sizes in rest.items()}
    return Profile("", smallest, {name: (most[name], *x) for name, x in rest.items()}, smallest)
