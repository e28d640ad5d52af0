"""Give a diffusion transformer's graph the weights that a LoRA writes. They start with no effect.

Each layer of a plugin gets `<layer>.lora`, its entries into the one tensor of factors. Each Gemm,
of which the timestep's MLP is made, gets `<layer>.lora_down` [rank, K] and `.lora_up` [rank, N].
"""

from __future__ import annotations

import dataclasses
import re

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from thor_trt import contracts
from thor_trt.bundle import adjustable
from thor_trt.bundle.shapes import plugin_op
from thor_trt.contracts import FusedLinear, Nvfp4SplitNFfn, ProjectedAttention
from thor_trt.contracts.linear import LORA_RANK
from thor_trt.errors import Error

FACTORS = "lora_factors"

_MOST_FACTORS = 2**31 - 1
_JOINED = re.compile(r"(?P<stem>.*\.to_)(?P<letters>[qkvg]{2,})")  # As in "attn1.to_qkv".
_SMALL_PORT = re.compile(r"(bias|gain|bound|norm_weight|modulation_table)$")


def joined_layers(layer: str) -> list[str]:
    """The names of its parts."""
    found = _JOINED.fullmatch(layer)
    return [found["stem"] + letter for letter in found["letters"]] if found else [layer]


def add_lora_ports(graph: onnx.GraphProto) -> None:
    weights = {tensor.name: tensor for tensor in graph.initializer}
    plugins = [node for node in graph.node if node.domain == contracts.DOMAIN]
    if FACTORS in weights or not plugins or "timestep" not in [x.name for x in graph.input]:
        return
    try:
        named = [
            (x, op := plugin_op(x), dict(zip(op.inputs(), x.input, strict=True))) for x in plugins
        ]
    except (Error, ValueError):
        return  # Whatever runs the graph says what is wrong with it.
    small, values_per_rank = set(), 0
    for node, op, ports in named:
        small |= {name for port, name in ports.items() if _SMALL_PORT.search(port)}
        if not isinstance(op, FusedLinear | Nvfp4SplitNFfn | ProjectedAttention):
            continue
        for port in dataclasses.replace(op, has_lora=1).inputs():
            if port.endswith("lora"):
                matrix = weights[ports[port.replace("lora", "weight")]]
                layer, (outputs, inputs) = matrix.name.removesuffix(".weight"), matrix.dims
                inputs *= 2 if port.replace("lora", "block_scales") in ports else 1
                parts = len(joined_layers(layer))
                values_per_rank += parts * inputs + outputs
                node.input.append(_add_zeros(graph, f"{layer}.lora", TensorProto.INT32, [parts, 2]))
        node.input.append(FACTORS)
        for attribute in [x for x in node.attribute if x.name == "has_lora"]:
            node.attribute.remove(attribute)
        node.attribute.append(helper.make_attribute("has_lora", 1))
    most = min(LORA_RANK.most * values_per_rank, _MOST_FACTORS)
    _add_zeros(graph, FACTORS, TensorProto.BFLOAT16, [LORA_RANK.step], most)
    for index, node in reversed(list(enumerate(graph.node))):
        if node.op_type == "Gemm":
            small.add(node.input[2])
            for new in reversed(_gemm_term(graph, node, *weights[node.input[1]].dims)):
                graph.node.insert(index + 1, new)
    for name in small & weights.keys():
        adjustable.mark(weights[name])


def _gemm_term(
    graph: onnx.GraphProto, node: onnx.NodeProto, outputs: int, inputs: int
) -> list[onnx.NodeProto]:
    """The nodes that follow `node`. They take x second, as TensorRT fuses siblings wrongly."""
    layer, y = node.input[1].removesuffix(".weight"), node.output[0]
    down, up = (
        _add_zeros(graph, f"{layer}.lora_{side}", TensorProto.FLOAT, [1, width], LORA_RANK.most)
        for side, width in (("down", inputs), ("up", outputs))
    )
    node.output[0], columns, ranks = (f"{layer}.{x}" for x in ("plain", "columns", "ranks"))
    return [
        helper.make_node("Transpose", node.input[:1], [columns], columns, perm=[1, 0]),
        helper.make_node("MatMul", [down, columns], [ranks], ranks),
        helper.make_node("Gemm", [ranks, up, node.output[0]], [y], f"{layer}.lora", transA=1),
    ]


def _add_zeros(
    graph: onnx.GraphProto, name: str, data_type: int, shape: list[int], most_rows: int = 0
) -> str:
    zeros = np.zeros(shape, helper.tensor_dtype_to_np_dtype(data_type))
    graph.initializer.append(adjustable.mark(numpy_helper.from_array(zeros, name), most_rows))
    return name
