"""Lower a graph to what TensorRT 10.13 parses, and hold it to the rules for deployed graphs."""

from __future__ import annotations

import itertools
import math
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Set
from typing import Any

import onnx
from onnx import TensorProto

from export.surgery.editing import ONNX_TYPES, PLUGIN_IDENTITY
from export.surgery.plan import Plan
from thor_trt import contracts
from thor_trt.bundle.element_types import element_types
from thor_trt.bundle.onnx_files import node_attributes
from thor_trt.errors import Error

DEPLOYED_OPSET = 22
_IR_VERSION = 10
_FP32, _BF16 = {TensorProto.FLOAT}, {TensorProto.BFLOAT16}
_FLOATS, _INTEGERS = _FP32 | _BF16, {TensorProto.INT32, TensorProto.INT64}
# The standard ops that a graph may hold, with the types of their data: the first input and output.
# The ONNX parser's operator table lists each pair, and neither TensorRT 10.13's headers nor its
# demos speak against it. They do against BF16 for Resize, Pad and reductions, which TensorRT-RTX
# builds all the same. Opset 23 gave these ops only new types.
DEPLOYABLE_OPS: Mapping[str, Set[int]] = {
    **dict.fromkeys(("Concat", "Expand", "Gather", "Identity", "Slice"), _FLOATS | _INTEGERS),
    **dict.fromkeys(("Reshape", "Squeeze", "Transpose", "Unsqueeze"), _FLOATS | _INTEGERS),
    **dict.fromkeys(("Add", "Cast", "Div", "Mul", "Shape", "Sub"), _FLOATS | _INTEGERS),
    **dict.fromkeys(("Conv", "Gelu", "Gemm", "MatMul", "Relu", "Sigmoid"), _FLOATS),
    **dict.fromkeys(("Cos", "ReduceMean", "Sin", "Softmax", "Sqrt", "TopK"), _FP32),
    "ArgMax": _FP32 | {TensorProto.INT64},
    "GatherElements": _BF16,
    "Max": {TensorProto.INT32},
}
_BANNED_TYPES = (TensorProto.UINT8, TensorProto.DOUBLE)
_ABSOLUTE_PATH = re.compile(r"""(^|[\s"'=])(/[\w.-]+/|[A-Za-z]:\\)""")


def lower(plan: Plan) -> None:
    model = plan.model
    model.ir_version = _IR_VERSION
    for opset in model.opset_import:
        if not opset.domain:
            opset.version = DEPLOYED_OPSET
    if problems := list(violations(plan)):
        raise Error(
            f"TensorRT 10.13 could not use this graph: {'; '.join(problems[:5])}. "
            "Install the pinned releases of diffusers and torch, or use --no-plugins."
        )


def violations(plan: Plan) -> Iterator[str]:
    model, graph = plan.model, plan.model.graph
    opsets = {opset.domain: opset.version for opset in model.opset_import}
    plugins = {contracts.DOMAIN: 1} if any(node.domain for node in graph.node) else {}
    if opsets != {"": DEPLOYED_OPSET} | plugins:
        yield f"it imports the opsets {opsets}"
    if model.functions:
        yield "it has local functions"
    for text in filter(_ABSOLUTE_PATH.search, _texts(model)):
        yield f"it holds a path, in {text!r}"

    types = {}
    for name, data_type, sizes in _tensors(graph):
        types[name] = data_type
        if data_type in _BANNED_TYPES:
            yield f"{name} is {TensorProto.DataType.Name(data_type)}"
        if 0 in sizes:
            yield f"{name} is empty"
        if math.prod(sizes) >= 2**31:
            yield f"{name} has 2^31 elements or more"
    if types.get("timestep", TensorProto.FLOAT) != TensorProto.FLOAT:
        yield "timestep is not FP32"

    for node in graph.node:
        if node.domain == contracts.DOMAIN:
            yield from _plugin_violations(node, types)
        elif node.domain:
            yield f"{node.name} is a {node.op_type}"
    yield from standard_op_violations(model, DEPLOYABLE_OPS)
    products = Counter(node.input[0] for node in graph.node if node.op_type in ("Gemm", "MatMul"))
    for name, count in products.items():
        if count > 1:  # TensorRT fuses such siblings, with wrong results on Thor.
            yield f"{count} native matrix products share the input {name}"
    yield from _indirect_weights(plan)


def standard_op_violations(
    model: onnx.ModelProto, allowed: Mapping[str, Set[int]]
) -> Iterator[str]:
    types = element_types(model)
    for node in (node for node in model.graph.node if not node.domain):
        if node.op_type not in allowed:
            yield f"{node.name} is a {node.op_type}"
            continue
        used = {types.get(name, TensorProto.UNDEFINED) for name in (node.input[0], node.output[0])}
        for data_type in used - allowed[node.op_type]:
            yield f"{node.name} is a {node.op_type} in {TensorProto.DataType.Name(data_type)}"


def _plugin_violations(node: onnx.NodeProto, types: dict[str, int]) -> Iterator[str]:
    attributes = node_attributes(node)
    for key, value in PLUGIN_IDENTITY.items():
        if attributes.get(key) != value:
            yield f"{node.name} lacks {key}={value}"
    op = contracts.make_op(node.op_type, attributes)
    for names, ports in ((node.input, op.inputs()), (node.output, op.outputs())):
        if [types.get(name) for name in names] != [ONNX_TYPES[kind] for kind in ports.values()]:
            yield f"{node.name} does not have the tensors {ports}"


def _indirect_weights(plan: Plan) -> Iterator[str]:
    """Plugin inputs that standard ops make from checkpoint tensors alone."""
    graph = plan.model.graph
    weights = {tensor.name for tensor in graph.initializer if not tensor.raw_data}
    from_weights, from_inputs = set(weights), {value.name for value in graph.input}
    for node in graph.node:
        if node.domain == contracts.DOMAIN:
            for name in node.input:
                if name in from_weights and name not in weights and name not in from_inputs:
                    yield f"a standard op lies between a weight and {node.name}"
        for reached in (from_weights, from_inputs):
            if node.op_type != "Shape" and not reached.isdisjoint(node.input):
                reached.update(node.output)


def _tensors(graph: onnx.GraphProto) -> Iterator[tuple[str, int, list[int]]]:
    """Name, type and the sizes that are static."""
    for tensor in graph.initializer:
        yield tensor.name, tensor.data_type, list(tensor.dims)
    for value in itertools.chain(graph.input, graph.value_info, graph.output):
        kind = value.type.tensor_type
        sizes = [size.dim_value for size in kind.shape.dim if size.HasField("dim_value")]
        yield value.name, kind.elem_type, sizes


def _texts(model: onnx.ModelProto) -> Iterator[str]:
    graph = model.graph
    values = (*graph.input, *graph.value_info, *graph.output)
    holders: list[Any] = [model, graph, *graph.node, *graph.initializer, *values]
    for holder in holders:
        yield holder.doc_string
        yield from (entry.value for entry in holder.metadata_props)
