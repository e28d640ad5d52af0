"""Read a part's ONNX file and find its weights, without torch."""

from __future__ import annotations

import math
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError, Message

from thor_trt import contracts
from thor_trt.bundle.manifest import Binding
from thor_trt.bundle.migrations import migrate
from thor_trt.bundle.ports import Port, next_state
from thor_trt.errors import Error
from thor_trt.models.description import Inputs

_SHARED = "shared"


def read_model(path: Path, *, as_stored: bool = False) -> onnx.ModelProto:
    """Without its external data. One from an earlier release is migrated, unless `as_stored`."""
    try:
        model = onnx.load(path, format="protobuf", load_external_data=False)
    except (OSError, DecodeError) as error:
        raise damaged(path, error) from None
    if not model.graph.output:
        raise damaged(path, "it holds no graph")
    if not _is_text(model.graph):
        raise damaged(path, "a name in it is not text")
    try:
        external_weights(model), ports(model.graph.input), ports(model.graph.output)
        for tensor in model.graph.initializer:
            if tensor.data_location != onnx.TensorProto.EXTERNAL:
                onnx.numpy_helper.to_array(tensor)
    except (KeyError, TypeError, ValueError) as error:
        raise damaged(path, f"a tensor's type, size or place is unreadable ({error})") from None
    if not as_stored:
        migrate(model.graph)
    return model


def _is_text(message: Any) -> bool:
    """protobuf gives bytes for a string that is not UTF-8."""
    for field, value in message.ListFields():
        if field.type not in (field.TYPE_STRING, field.TYPE_MESSAGE):
            continue
        for x in [value] if isinstance(value, str | bytes | Message) else value:
            if isinstance(x, bytes) or (isinstance(x, Message) and not _is_text(x)):
                return False
    return True


def numpy_type(element_type: int) -> np.dtype:
    return np.dtype(onnx.helper.tensor_dtype_to_np_dtype(element_type))


def ports(values: Iterable[onnx.ValueInfoProto]) -> dict[str, Port]:
    tensors = {value.name: value.type.tensor_type for value in values}
    return {
        name: Port(
            numpy_type(tensor.elem_type),
            tuple(
                size.dim_value or size.dim_param or f"{name}.{axis}"
                for axis, size in enumerate(tensor.shape.dim)
            ),
        )
        for name, tensor in tensors.items()
    }


def initializer_ports(graph: onnx.GraphProto) -> dict[str, Port]:
    return {x.name: Port(numpy_type(x.data_type), tuple(x.dims)) for x in graph.initializer}


def declared_inputs(model: onnx.ModelProto) -> Inputs:
    weights = {tensor.name for tensor in model.graph.initializer}
    return {name: x.shape for name, x in ports(model.graph.input).items() if name not in weights}


def external_weights(model: onnx.ModelProto) -> dict[str, Binding]:
    weights = {}
    for tensor in model.graph.initializer:
        if tensor.data_location == onnx.TensorProto.EXTERNAL:
            place = {entry.key: entry.value for entry in tensor.external_data}
            dtype = numpy_type(tensor.data_type)
            weights[tensor.name] = Binding(
                file=place.get("location", ""),
                offset=int(place.get("offset", 0)),
                bytes=math.prod(tensor.dims) * dtype.itemsize,
                dtype=dtype.name,
                shape=list(tensor.dims),
            )
    return weights


def mark_shared(tensor: onnx.TensorProto) -> None:
    """Says that another part reads the same bytes, so that backends load them once."""
    tensor.metadata_props.add(key=_SHARED, value="1")


def shared_weights(model: onnx.ModelProto) -> set[str]:
    tensors = model.graph.initializer
    return {x.name for x in tensors if any(entry.key == _SHARED for entry in x.metadata_props)}


def has_plugins(model: onnx.ModelProto) -> bool:
    return any(node.domain == contracts.DOMAIN for node in model.graph.node)


def states(graph: onnx.GraphProto) -> list[str]:
    """The inputs that go through one plugin to an output, and so may share its buffer."""
    outputs = {value.name for value in graph.output}
    passed = {
        name
        for node in graph.node
        if node.domain == contracts.DOMAIN
        for name in node.input
        if next_state(name) in node.output
    }
    return [x.name for x in graph.input if x.name in passed and next_state(x.name) in outputs]


def runs_at_many_sizes(graph: onnx.GraphProto) -> bool:
    """Whether calls on one set of states can differ in size, as a decoder's do and a VAE's not."""
    sizes = {
        value.name: {x.dim_param.rpartition("*")[2] for x in value.type.tensor_type.shape.dim}
        for value in graph.input
    }
    fixed = {size for name in states(graph) for size in sizes[name]}
    return bool(fixed) and not all(fixed >= named for named in sizes.values())


def damaged(path: Path, cause: object) -> Error:
    return Error(f"{path} is damaged: {cause}. Copy the bundle again, or export it again.")


def node_attributes(node: onnx.NodeProto) -> dict[str, Any]:
    values = {entry.name: onnx.helper.get_attribute_value(entry) for entry in node.attribute}
    return {
        key: x.decode(errors="replace") if isinstance(x, bytes) else x for key, x in values.items()
    }
