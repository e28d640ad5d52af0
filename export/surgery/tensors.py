"""Questions about a graph's tensors. graphsurgeon's are not hashable, so sets hold names."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import onnx_graphsurgeon as gs
from onnx import TensorProto
from onnx_graphsurgeon.exporters.onnx_exporter import OnnxExporter, dtype_to_onnx
from torch import Tensor

from export.surgery.weights import Weight
from thor_trt.runtime.eager.initializers import read_inline
from thor_trt.runtime.eager.standard_ops import STANDARD_OPS


def onnx_type(tensor: gs.Tensor) -> int:
    return dtype_to_onnx(tensor.dtype)


def producer(tensor: gs.Tensor) -> gs.Node:
    """Graph inputs and constants have none: their `inputs` are empty."""
    return tensor.inputs[0]


def only_relabels(node: gs.Node) -> bool:
    """Whether the output has the input's values in the same order, to within BF16's rounding."""
    if node.op == "Cast":
        return node.attrs["to"] in (TensorProto.BFLOAT16, TensorProto.FLOAT)
    return node.op in ("Identity", "Reshape")


def aliases(tensor: gs.Tensor) -> list[gs.Tensor]:
    """`tensor`, then each earlier tensor that it only relabels."""
    chain = [tensor]
    while chain[-1].inputs and only_relabels(node := producer(chain[-1])):
        chain.append(node.inputs[0])
    return chain


def origin(tensor: gs.Tensor) -> gs.Tensor:
    """The earliest alias that has the same rows."""
    if not tensor.shape:
        return tensor
    return [x for x in aliases(tensor) if x.shape and x.shape[-1] == tensor.shape[-1]][-1]


def readers(tensor: gs.Tensor) -> list[gs.Node]:
    """The nodes that compute with the values of `tensor`."""
    found = []
    for node in tensor.outputs:
        if only_relabels(node):
            found += readers(node.outputs[0])
        elif node.op != "Shape":
            found.append(node)
    return found


def downstream(sources: Iterable[gs.Tensor], *, through_shapes: bool = False) -> set[str]:
    """The names of `sources` and of all that is computed from their values."""
    pending, names = list(sources), set()
    while pending:
        tensor = pending.pop()
        if tensor.name not in names:
            names.add(tensor.name)
            nodes = [node for node in tensor.outputs if through_shapes or node.op != "Shape"]
            pending += [output for node in nodes for output in node.outputs]
    return names


def upstream(sinks: Iterable[gs.Tensor]) -> set[str]:
    """The names of `sinks` and of all that they are computed from."""
    pending, names = list(sinks), set()
    while pending:
        tensor = pending.pop()
        if tensor.name not in names:
            names.add(tensor.name)
            pending += [source for node in tensor.inputs for source in node.inputs]
    return names


def evaluate(
    tensor: gs.Tensor,
    given: Mapping[str, Tensor],
    ops: Mapping[str, Callable[..., Any]] = STANDARD_OPS,
) -> Tensor:
    """The value of `tensor`. Raises LookupError if constants and `given` do not determine it."""
    values = dict(given)

    def value_of(wanted: gs.Tensor) -> Tensor:
        if wanted.name in values:
            return values[wanted.name]
        if isinstance(wanted, gs.Constant) and not isinstance(wanted, Weight):
            return read_inline(OnnxExporter.export_tensor_proto(wanted))
        if not wanted.inputs or (node := producer(wanted)).op not in ops:
            raise LookupError(f"it depends on {wanted.name}")
        results = ops[node.op](*map(value_of, node.inputs), **node.attrs)
        names = [output.name for output in node.outputs]
        values.update(
            zip(names, [results] if isinstance(results, Tensor) else results, strict=True)
        )
        return values[wanted.name]

    return value_of(tensor)
