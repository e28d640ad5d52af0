"""Run a graph without plugins in onnxruntime, whose CPU kernels take FP32 but not BF16."""

from __future__ import annotations

from collections.abc import Mapping

import onnx
import onnxruntime
import torch
from onnx import TensorProto
from torch import Tensor

from thor_trt.runtime.eager.initializers import read_inline


class Fp32Session:
    """`model` with every BF16 widened. `weights` holds the initializers that are not inline."""

    def __init__(self, model: onnx.ModelProto, weights: Mapping[str, Tensor]) -> None:
        self._weights = {name: weight.float().numpy() for name, weight in weights.items()}
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = torch.get_num_threads()
        options.log_severity_level = 3  # Errors only.
        self._session = onnxruntime.InferenceSession(
            _widen(model, weights).SerializeToString(), options, ["CPUExecutionProvider"]
        )

    def __call__(self, inputs: Mapping[str, Tensor]) -> Tensor:
        (output,) = self.outputs(inputs).values()
        return output

    def outputs(self, inputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
        feed = {n: (x.float() if x.is_floating_point() else x).numpy() for n, x in inputs.items()}
        results = self._session.run(None, feed | self._weights)
        names = (output.name for output in self._session.get_outputs())
        return dict(zip(names, map(torch.from_numpy, results), strict=True))


def _widen(original: onnx.ModelProto, weights: Mapping[str, Tensor]) -> onnx.ModelProto:
    """The weights become inputs, which keeps the model under protobuf's 2 GB."""
    model = onnx.ModelProto()
    model.CopyFrom(original)
    graph = model.graph
    del graph.initializer[:]
    for tensor in original.graph.initializer:
        if tensor.name in weights:
            value = onnx.helper.make_tensor_value_info(tensor.name, tensor.data_type, tensor.dims)
            graph.input.append(value)
        elif tensor.data_type == TensorProto.BFLOAT16:
            wide = read_inline(tensor).float().numpy()
            graph.initializer.append(onnx.numpy_helper.from_array(wide, tensor.name))
        else:
            graph.initializer.append(tensor)
    for value in (*graph.input, *graph.value_info, *graph.output):
        if value.type.tensor_type.elem_type == TensorProto.BFLOAT16:
            value.type.tensor_type.elem_type = TensorProto.FLOAT
    for node in graph.node:
        for attribute in node.attribute:
            if (node.op_type, attribute.name, attribute.i) == ("Cast", "to", TensorProto.BFLOAT16):
                attribute.i = TensorProto.FLOAT
    return model
