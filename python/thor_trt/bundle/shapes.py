"""The shape of every tensor in a graph at one size, without weights or torch."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper
from onnx.reference import ReferenceEvaluator

from thor_trt import contracts
from thor_trt.errors import Error

Shapes = dict[str, tuple[int, ...]]

_SMALL = 64  # Elements. Tensors up to this size may be shapes, so their values are worked out.
_ELEMENT_TYPES = {
    "bfloat16": TensorProto.BFLOAT16,
    "float32": TensorProto.FLOAT,
    "int8": TensorProto.INT8,
    "int32": TensorProto.INT32,
}


def tensor_types(model: onnx.ModelProto, inputs: Shapes) -> Iterator[tuple[str, onnx.TypeProto]]:
    """Every tensor in graph order, with its shape when the dynamic inputs have these.

    ONNX's own inference stops at a plugin node and at most arithmetic on shapes.
    """
    types: dict[str, onnx.TypeProto] = {}
    values: dict[str, np.ndarray] = {}
    for value in model.graph.input:
        shape = inputs.get(value.name, dimensions(value.type))
        types[value.name] = helper.make_tensor_type_proto(value.type.tensor_type.elem_type, shape)
    for tensor in model.graph.initializer:
        types[tensor.name] = helper.make_tensor_type_proto(tensor.data_type, tensor.dims)
        if tensor.data_location != TensorProto.EXTERNAL and math.prod(tensor.dims) <= _SMALL:
            values[tensor.name] = numpy_helper.to_array(tensor)
    yield from list(types.items())

    opsets = {entry.domain: entry.version for entry in model.opset_import}
    for node in model.graph.node:
        try:
            if node.domain == contracts.DOMAIN:
                outputs = _plugin_outputs(node, types)
            else:
                outputs = _standard_outputs(node, types, values, opsets)
        except Error:
            raise
        except Exception as error:  # ONNX's errors share no narrower base.
            raise Error(
                f"the {node.op_type} node {node.name!r} does not accept the inputs {inputs} "
                f"({error}). Use another --size or --frames, or export the model again."
            ) from error
        types |= outputs
        yield from outputs.items()


def static_shape(name: str, kind: onnx.TypeProto) -> tuple[int, ...]:
    dims = dimensions(kind)
    if None in dims or not kind.tensor_type.HasField("shape"):
        raise Error(f"the size of the tensor {name!r} is unknown. Export the model again.")
    return tuple(size or 0 for size in dims)


def _plugin_outputs(
    node: onnx.NodeProto, types: dict[str, onnx.TypeProto]
) -> dict[str, onnx.TypeProto]:
    op = plugin_op(node)
    ports = zip(op.inputs(), node.input, strict=True)
    shapes = op.output_shapes({port: static_shape(name, types[name]) for port, name in ports})
    return {
        name: helper.make_tensor_type_proto(_ELEMENT_TYPES[dtype], shape)
        for name, dtype, shape in zip(node.output, op.outputs().values(), shapes, strict=True)
    }


def _standard_outputs(
    node: onnx.NodeProto,
    types: dict[str, onnx.TypeProto],
    values: dict[str, np.ndarray],
    opsets: dict[str, int],
) -> dict[str, onnx.TypeProto]:
    """Also adds to `values` the outputs that are small and depend on no data."""
    names = [name for name in node.input if name]
    known = {name: values[name] for name in names if name in values}
    outputs = onnx.shape_inference.infer_node_outputs(
        onnx.defs.get_schema(node.op_type, opsets[node.domain], node.domain),
        node,
        {name: types[name] for name in names},
        {name: numpy_helper.from_array(value) for name, value in known.items()},
        opset_imports=[helper.make_opsetid(*entry) for entry in opsets.items()],
    )
    if node.op_type == "Shape":
        span = _attributes(node)
        shape = static_shape(names[0], types[names[0]])[span.get("start") : span.get("end")]
        values[node.output[0]] = np.array(shape, np.int64)
    elif known.keys() == set(names) and all(
        math.prod(static_shape(*output)) <= _SMALL for output in outputs.items()
    ):
        results = ReferenceEvaluator(node, opsets=opsets).run(None, known)
        values.update(zip(node.output, map(np.asarray, results), strict=True))
    return outputs


def dimensions(kind: onnx.TypeProto) -> tuple[int | None, ...]:
    dims = kind.tensor_type.shape.dim
    return tuple(dim.dim_value if dim.HasField("dim_value") else None for dim in dims)


def _attributes(node: onnx.NodeProto) -> dict[str, Any]:
    raw = {entry.name: helper.get_attribute_value(entry) for entry in node.attribute}
    return {
        key: value.decode(errors="replace") if isinstance(value, bytes) else value
        for key, value in raw.items()
    }


def plugin_op(node: onnx.NodeProto) -> contracts.Op:
    return contracts.make_op(node.op_type, _attributes(node))
