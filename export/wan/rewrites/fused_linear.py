"""Rules that make a `FusedLinear` of a linear layer, then move its neighbours into it."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import onnx_graphsurgeon as gs
from onnx import TensorProto

from export.plan import Copied
from export.precision import Layer
from export.surgery.editing import read_plugin
from export.surgery.patterns import (
    Found,
    Pattern,
    Rule,
    anything,
    node,
    ones,
    require,
    reshaped,
    weight,
)
from export.surgery.tensors import producer, readers
from export.surgery.weights import Weight, matrix
from export.wan.rewrites.context import WanContext
from thor_trt.contracts import FusedLinear

_INPUT_MULTIPLE = {"bf16": 16, "fp8": 16, "nvfp4": 64}
_OUTPUT_MULTIPLE = 8


def new_linear(
    context: WanContext, name: str, layers: list[str], x: gs.Tensor, width: int
) -> gs.Variable:
    """One node for `layers`, which all read `x` and give `width` columns each."""
    weight_format, rows = context.format_of(layers[0]), width * len(layers)
    bias = Copied(f"{name}.bias", tuple(f"{layer}.bias" for layer in layers))
    stored = context.layers.get(layers[0], Layer(weight_format))
    keys = [f"{layer}.weight" for layer in layers]
    weights = matrix(name, keys, weight_format, rows, x.shape[-1], stored.per_row)
    ports = {
        "x": x,
        **weights,
        "bias": Weight(bias.initializer, TensorProto.BFLOAT16, [rows], bias),
    }
    if stored.input_bound:
        ports["input_bound"] = context.floats(f"{name}.input_bound", stored.input_bound)
    op = FusedLinear(weight_format, has_input_bound=int("input_bound" in ports))
    return context.plugin(name, op, ports, [*x.shape[:-1], rows])


def require_one_reader(output: gs.Tensor) -> None:
    require(len(readers(output)) == 1, f"{producer(output).name} has another reader")


def _layer(found: Found) -> str:
    return str(found["weight"].name.removesuffix(".weight"))


def _check_layer(found: Found, context: WanContext) -> None:
    layer, (rows, *columns) = _layer(found), found["weight"].shape
    bias, weight_format = found["bias"], context.format_of(layer)
    require(
        (bias.name, list(bias.shape)) == (f"{layer}.bias", [rows]),
        f"{bias.name} is not the bias of {layer}",
    )
    multiple = _INPUT_MULTIPLE[weight_format]
    require(
        math.prod(columns) % multiple == 0 and rows % _OUTPUT_MULTIPLE == 0,
        f"{layer} maps {math.prod(columns)} columns to {rows}, and in {weight_format} they must be "
        f"multiples of {multiple} and {_OUTPUT_MULTIPLE}",
    )


def _replace_linear(found: Found, context: WanContext) -> None:
    layer, x = _layer(found), context.on_grid(found["x"])
    y = new_linear(context, layer, [layer], x, found["weight"].shape[0])
    context.substitute(found["root"], y)


_product = node("MatMul", anything("x"), node("Transpose", weight("weight"), perm=[1, 0]))
LINEAR = Rule("linear", "Add", node("Add", _product, weight("bias")), _check_layer, _replace_linear)


def _check_patches(found: Found, context: WanContext) -> None:
    _check_layer(found, context)
    attributes, patch = producer(found["conv"]).attrs, list(context.patch)
    require(found["x"] is context.latents, "the convolution does not read the latents")
    require(
        attributes["strides"] == patch == list(found["weight"].shape[2:]),
        f"the convolution's kernel and strides are not the patch, {patch}",
    )


def _replace_patches(found: Found, context: WanContext) -> None:
    """A convolution whose windows tile its input is a linear layer on (channel, patch) features."""
    layer, (width, channels, *patch) = _layer(found), found["weight"].shape
    pieces, shape = [context.integers(1, channels)], [1, channels]
    for axis, step in enumerate(patch):
        pieces += [context.grid_sizes(slice(axis, axis + 1)), context.integers(step)]
        shape += [context.grid_axes[axis], step]
    x = context.reshape(found["x"], pieces, shape)
    order = [0, 2, 4, 6, 1, 3, 5, 7]
    x = context.add("Transpose", [x], x.dtype, [shape[axis] for axis in order], perm=order)
    features = channels * math.prod(patch)
    pieces = [context.integers(1), context.grid_sizes(), context.integers(features)]
    x = context.reshape(x, pieces, [1, *context.grid_axes, features])
    context.substitute(found["root"], new_linear(context, layer, [layer], x, width))


_conv = node(
    "Conv",
    anything("x"),
    weight("weight"),
    weight("bias"),
    name="conv",
    pads=[0] * 6,
    dilations=[1] * 3,
    group=1,
)
PATCH_EMBEDDING = Rule(
    "patch_embedding",
    "Transpose",
    node("Transpose", reshaped(_conv), perm=[0, 2, 1]),
    _check_patches,
    _replace_patches,
)


def _extend(
    found: Found, context: WanContext, new_ports: Mapping[str, gs.Tensor], **attributes: Any
) -> None:
    """Replace the root by the node of "linear" with more ports and other attributes."""
    linear = found["linear"]
    op, ports = read_plugin(linear)
    op, ports = replace(op, **attributes), ports | dict(new_ports)
    context.substitute(
        found["root"], context.plugin(producer(linear).name, op, ports, linear.shape)
    )


def _modulation_row(name: str) -> Pattern:
    return node("Split", node("Add", weight("table"), anything("modulation")), name=name, axis=1)


def _row_index(row: gs.Tensor) -> int:
    return [output.name for output in producer(row).outputs].index(row.name)


def _check_modulation(found: Found, *rows: str) -> None:
    split, table, modulation = producer(found[rows[0]]), found["table"], found["modulation"]
    require(
        all(producer(found[row]) is split for row in rows),
        f"{' and '.join(rows)} come from different tables",
    )
    require(len(split.outputs) == table.shape[1], f"{table.name} is not split into single rows")
    require(
        modulation.shape[0] == found["modulated"].shape[0],
        "the tokens are not grouped as the modulation is",
    )
    present = read_plugin(found["linear"])[1].get("modulation_table", table)
    require(present is table, f"the layer already has the table {present.name}")


def _modulation_ports(found: Found, context: WanContext) -> dict[str, gs.Tensor]:
    rows = context.modulation(found["modulation"])
    return {"modulation_table": found["table"], "modulation": rows}


def _linear_of(x: Pattern) -> Pattern:
    """A FusedLinear with no norm, whose input matches `x`."""

    def match(tensor: gs.Tensor, found: Found) -> None:
        node("FusedLinear", name="linear", norm="none")(tensor, found)
        x(read_plugin(found["linear"])[1]["x"], found)

    return match


def _layer_norm(*parameters: Pattern) -> Pattern:
    return node("LayerNormalization", anything("x"), *parameters, name="norm", axis=-1)


def _epsilon(found: Found) -> float:
    return float(producer(found["norm"]).attrs["epsilon"])


def _replace_modulated_norm(found: Found, context: WanContext) -> None:
    ports = {"x": context.on_grid(found["x"]), **_modulation_ports(found, context)}
    rows = {"shift_row": _row_index(found["shift"]), "scale_row": _row_index(found["scale"])}
    _extend(found, context, ports, norm="modulated", epsilon=_epsilon(found), **rows)


_gain = node("Add", _modulation_row("scale"), ones)
_scaled = node("Mul", _layer_norm(ones), _gain, name="modulated")
MODULATED_NORM = Rule(
    "modulated_norm",
    "FusedLinear",
    _linear_of(node("Add", _scaled, _modulation_row("shift"))),
    lambda found, _: _check_modulation(found, "shift", "scale"),
    _replace_modulated_norm,
)


def _check_affine_norm(found: Found, context: WanContext) -> None:
    for parameter in (found["norm_weight"], found["norm_bias"]):
        require(parameter.data_type == TensorProto.FLOAT, f"{parameter.name} is not FP32")


def _replace_affine_norm(found: Found, context: WanContext) -> None:
    ports = {port: found[port] for port in ("norm_weight", "norm_bias")}
    ports["x"] = context.on_grid(found["x"])
    _extend(found, context, ports, norm="affine", epsilon=_epsilon(found))


AFFINE_NORM = Rule(
    "affine_norm",
    "FusedLinear",
    _linear_of(_layer_norm(weight("norm_weight"), weight("norm_bias"))),
    _check_affine_norm,
    _replace_affine_norm,
)

_no_epilogue = node("FusedLinear", name="linear", epilogue="none")

GELU: Rule[WanContext] = Rule(
    "gelu",
    "Gelu",
    node("Gelu", _no_epilogue, approximate="tanh"),
    lambda found, _: require_one_reader(found["linear"]),
    lambda found, context: _extend(found, context, {}, epilogue="gelu"),
)


def _check_residual(found: Found, context: WanContext) -> None:
    require_one_reader(found["linear"])
    residual = found["residual"]
    require(residual.shape == found["root"].shape, f"{residual.name} is broadcast")


def _replace_residual(found: Found, context: WanContext) -> None:
    _extend(found, context, {"residual": context.on_grid(found["residual"])}, epilogue="residual")


RESIDUAL = Rule(
    "residual",
    "Add",
    node("Add", anything("residual"), _no_epilogue),
    _check_residual,
    _replace_residual,
)


def _check_gated_residual(found: Found, context: WanContext) -> None:
    _check_residual(found, context)
    _check_modulation(found, "gate")


def _replace_gated_residual(found: Found, context: WanContext) -> None:
    ports = {"residual": context.on_grid(found["residual"]), **_modulation_ports(found, context)}
    _extend(found, context, ports, epilogue="gated_residual", gate_row=_row_index(found["gate"]))


_gated = node("Mul", _no_epilogue, _modulation_row("gate"), name="modulated")
GATED_RESIDUAL = Rule(
    "gated_residual",
    "Add",
    node("Add", anything("residual"), _gated),
    _check_gated_residual,
    _replace_gated_residual,
)
