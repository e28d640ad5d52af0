"""Chains of standard ops that torch has a faster way to run.

Opset 22 has no node for SiLU, the RMS norm or attention. TensorRT fuses their pieces itself; run
one by one, they would take the VAE longer than its convolutions do.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from typing import Any

import onnx
import torch
from onnx import NodeProto, TensorProto, helper, numpy_helper
from torch import Tensor
from torch.nn import functional


def _rms_norm_along(x: Tensor, gain: Tensor, axis: int, epsilon: float) -> Tensor:
    rows = x.movedim(axis, -1)
    return functional.rms_norm(rows, rows.shape[-1:], gain.flatten(), epsilon).movedim(-1, axis)


def _one_head(q: Tensor, k: Tensor, v: Tensor, scale: float) -> Tensor:
    """The scores are FP32, yet come from the tensor cores. No fused kernel is as fast at 384."""
    scores = q.float() @ k.float().mT if q.is_cpu else torch.bmm(q, k.mT, torch.float32)
    return scores.mul_(scale).softmax(-1).to(v.dtype) @ v


CHAIN_OPS: dict[str, Callable[..., Tensor]] = {
    "OneHeadAttention": _one_head,
    "RmsNormAlong": _rms_norm_along,
    "Silu": functional.silu,
    "TransposedCopy": lambda x, perm: x.permute(perm).clone(memory_format=torch.contiguous_format),
}


def fuse_chains(graph: onnx.GraphProto, given: Collection[str]) -> list[NodeProto]:
    """The graph's nodes, with the last of each chain reading the chain's own inputs.

    The rest of a chain stays, for whatever else reads it. No chain passes through `given`.
    """
    makers = {x: node for node in graph.node for x in node.output if x not in given}
    constants = {tensor.name: tensor for tensor in graph.initializer}
    outputs = {value.name for value in graph.output}

    def inputs_of(name: str, op: str) -> list[str]:
        return list(makers[name].input) if name in makers and makers[name].op_type == op else []

    def fused(node: NodeProto) -> NodeProto:
        def instead(op: str, *inputs: str, **attributes: Any) -> NodeProto:
            return helper.make_node(op, inputs, node.output, node.name, **attributes)

        if node.op_type == "Mul" and inputs_of(node.input[1], "Sigmoid") == node.input[:1]:
            return instead("Silu", node.input[0])
        if node.op_type == "Mul" and (norm := _match_rms_norm(node, inputs_of, makers, constants)):
            return instead("RmsNormAlong", norm[0], node.input[1], axis=norm[1], epsilon=norm[2])
        if node.op_type == "MatMul" and (head := _match_head(node, inputs_of, makers, constants)):
            return instead("OneHeadAttention", *head[:2], node.input[1], scale=head[2])
        is_output = node.op_type == "Transpose" and node.output[0] in outputs
        if is_output and inputs_of(node.input[0], "Slice"):
            # As a view, it would hold on to all that it was cut from.
            return instead("TransposedCopy", *node.input, perm=list(node.attribute[0].ints))
        return node

    return [node if node.domain else fused(node) for node in graph.node]


def _match_rms_norm(
    node: NodeProto,
    inputs_of: Callable[[str, str], list[str]],
    makers: Mapping[str, NodeProto],
    constants: Mapping[str, TensorProto],
) -> tuple[str, int, float] | None:
    """x, the axis and epsilon of bf16(x / sqrt(mean(x * x) + epsilon)) * gain."""
    try:
        (normed,) = inputs_of(node.input[0], "Cast")
        wide, root = inputs_of(normed, "Div")
        (x,), (total,) = inputs_of(wide, "Cast"), inputs_of(root, "Sqrt")
        mean, epsilon_name = inputs_of(total, "Add")
        squares, axes = inputs_of(mean, "ReduceMean")
        axis, epsilon = (numpy_helper.to_array(constants[n]).item() for n in (axes, epsilon_name))
        gain = constants[node.input[1]]
    except (KeyError, ValueError):
        return None
    plain = inputs_of(squares, "Mul") == [wide, wide] and not makers[mean].attribute
    along_axis = gain.data_type == TensorProto.BFLOAT16 and set(gain.dims[1:]) <= {1}
    return (x, axis, epsilon) if plain and along_axis else None


def _match_head(
    node: NodeProto,
    inputs_of: Callable[[str, str], list[str]],
    makers: Mapping[str, NodeProto],
    constants: Mapping[str, TensorProto],
) -> tuple[str, str, float] | None:
    """q, k and the scale of bf16(softmax(fp32(q) * scale @ fp32(k).mT)) @ v."""
    try:
        (weights,) = inputs_of(node.input[0], "Cast")
        (scores,) = inputs_of(weights, "Softmax")
        scaled, turned = inputs_of(scores, "MatMul")
        (wide_q, scale_name), (wide_k,) = inputs_of(scaled, "Mul"), inputs_of(turned, "Transpose")
        (q,), (k,) = inputs_of(wide_q, "Cast"), inputs_of(wide_k, "Cast")
        scale = numpy_helper.to_array(constants[scale_name]).item()
    except (KeyError, ValueError):
        return None
    plain = list(makers[turned].attribute[0].ints) == [0, 2, 1] and not makers[weights].attribute
    return (q, k, scale) if plain else None
