"""Linear layers, with the norm in front of them or the residual behind."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import onnx_graphsurgeon as gs
import torch

from export.qwen.config import EMBEDDING, HEAD_RUNS, ROW_MULTIPLE
from export.qwen.derived import Derived, Span
from export.qwen.rewrites.context import QwenContext
from export.rounding.precision import Layer
from export.surgery.patterns import (
    Found,
    Pattern,
    Rule,
    anything,
    constant,
    node,
    ones,
    require,
    same,
    the_one,
    weight,
)
from export.surgery.tensors import producer
from thor_trt.contracts import FusedLinear


def layer_of(matrix_weight: gs.Tensor) -> str:
    return str(matrix_weight.name.removesuffix(".weight"))


def product(x: Pattern, name: str) -> Pattern:
    return node("MatMul", x, node("Transpose", weight(name), perm=[1, 0]))


_mean_square = node("ReduceMean", node("Pow", same("x"), constant(2)), constant(-1), keepdims=1)
_scale = node("Reciprocal", node("Sqrt", node("Add", _mean_square, same("epsilon"))))
# Zero-centred. Several layers in one pattern may read it.
NORMED = node("Mul", node("Mul", same("x"), _scale), node("Add", same("norm_weight"), ones))


def check_norm(found: Found, context: QwenContext) -> None:
    the_one(found, "x")
    weight("gain")(the_one(found, "norm_weight"), {})
    constant(torch.tensor(context.config.epsilon).item())(the_one(found, "epsilon"), {})


def norm_ports(found: Found, context: QwenContext) -> dict[str, gs.Tensor]:
    return {"x": the_one(found, "x"), "norm_weight": context.gain(the_one(found, "norm_weight"))}


def matrix_ports(
    matrix_weight: gs.Tensor, context: QwenContext, prefix: str = ""
) -> dict[str, gs.Tensor]:
    key = matrix_weight.name
    ports = context.matrix(layer_of(matrix_weight), [key], context.layer(key), *matrix_weight.shape)
    return {prefix + port: tensor for port, tensor in ports.items()}


def _linear(layer: Layer, **attributes: Any) -> FusedLinear:
    attributes["has_input_bound"] = int(layer.input_bound is not None)
    attributes["rounds_inputs"] = int(layer.rounds_inputs)
    return FusedLinear(layer.weight_format, has_bias=0, **attributes)


def normed_linear(
    name: str, layer: Layer, ports: Mapping[str, gs.Tensor], context: QwenContext
) -> gs.Variable:
    """With a `side_weight` among the ports, its node has a second output."""
    side = ports.get("side_weight")
    op = _linear(layer, norm="rms", epsilon=context.config.epsilon, has_side=int(side is not None))
    y = context.plugin(name, op, ports, [*ports["x"].shape[:-1], ports["weight"].shape[0]])
    if side is not None:
        shape = [*y.shape[:-1], side.shape[0]]
        producer(y).outputs.append(gs.Variable(f"{name}.side_y", y.dtype, shape))
    return y


def _check_residual(found: Found, context: QwenContext) -> None:
    residual = found["residual"]
    require(residual.shape == found["root"].shape, f"{residual.name} is broadcast")


def _replace_residual(found: Found, context: QwenContext) -> None:
    layer = layer_of(found["weight"])
    op = _linear(context.layer(layer), epilogue="residual")
    ports = {"x": found["x"], "residual": found["residual"]} | matrix_ports(
        found["weight"], context
    )
    context.substitute(found["root"], context.plugin(layer, op, ports, found["root"].shape))


RESIDUAL = Rule(
    "residual",
    "Add",
    node("Add", anything("residual"), product(anything("x"), "weight")),
    _check_residual,
    _replace_residual,
)


def _check_head(found: Found, context: QwenContext) -> None:
    require(found["root"] is context.graph.outputs[0], "it does not give the logits")
    check_norm(found, context)


def _replace_head(found: Found, context: QwenContext) -> None:
    name, tokens = layer_of(found["weight"]), found["weight"].shape[0]
    key = EMBEDDING if context.config.tied_head else found["weight"].name
    rows = context.config.head_rows
    # The padding repeats the first rows, so it has codes in any format. Its logits are cut off.
    padded = Derived((Span(key, 0, tokens),) * -(-rows // tokens))[:rows]
    run = rows if rows % (ROW_MULTIPLE * HEAD_RUNS) else rows // HEAD_RUNS
    layer, ports = context.layer(name), norm_ports(found, context)
    ports |= context.joined(name, padded, run, layer)
    context.substitute(found["root"], normed_linear(name, layer, ports, context))


HEAD = Rule("head", "MatMul", product(NORMED, "weight"), _check_head, _replace_head)
