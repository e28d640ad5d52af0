"""The types in which a graph's standard ops compute, and a way round those that TensorRT lacks."""

from __future__ import annotations

import onnx
from onnx import TensorProto, helper

# The VAE graphs that 0.1.0 stored have these in BF16. TensorRT has no such Resize, and its
# headers leave BF16 out of a reduction's types and of those that a padding value converts to.
_NEED_FP32 = ("Pad", "ReduceMean", "Resize")


def element_types(model: onnx.ModelProto) -> dict[str, int]:
    """By tensor name. It needs no weights."""
    graph = onnx.shape_inference.infer_shapes(model).graph
    values = (*graph.input, *graph.value_info, *graph.output)
    types = {value.name: value.type.tensor_type.elem_type for value in values}
    return types | {tensor.name: tensor.data_type for tensor in graph.initializer}


def widen_for_tensorrt(model: onnx.ModelProto) -> None:
    """Puts casts to FP32 and back around each BF16 node that TensorRT is not known to build."""
    nodes = model.graph.node
    suspects = [index for index, node in enumerate(nodes) if node.op_type in _NEED_FP32]
    types = element_types(model) if suspects else {}
    for index in reversed(suspects):
        node = nodes[index]
        x, y = node.input[0], node.output[0]
        if types.get(x) == TensorProto.BFLOAT16:
            node.input[0], node.output[0] = wide_x, wide_y = f"{y}.fp32_input", f"{y}.fp32"
            nodes.insert(index + 1, _cast(wide_y, y, TensorProto.BFLOAT16))
            nodes.insert(index, _cast(x, wide_x, TensorProto.FLOAT))


def _cast(x: str, y: str, data_type: int) -> onnx.NodeProto:
    return helper.make_node("Cast", [x], [y], f"{y}.cast", to=data_type)
