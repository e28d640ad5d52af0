"""Rules that make a `FusedLinear` of a linear layer, with no norm or epilogue yet."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import replace

import onnx_graphsurgeon as gs
from onnx import TensorProto

from export.rounding.precision import Layer
from export.surgery.patterns import (
    Found,
    Rule,
    anything,
    node,
    require,
    reshaped,
    weight,
)
from export.surgery.plan import Copied
from export.surgery.tensors import producer, readers
from export.surgery.weights import Weight, matrix
from export.wan.rewrites.context import WanContext
from thor_trt.contracts import FusedLinear, weight_ports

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


def output_bound(ports: Mapping[str, gs.Tensor], name: str) -> Weight:
    """Has an NVFP4 layer's recipe also give its largest row norm and its largest bias."""
    (bias_key,) = ports["bias"].recipe.keys
    recipe = replace(ports["weight"].recipe, hidden_bound=name, bias_key=bias_key)
    for port in weight_ports("nvfp4"):
        ports[port].recipe = recipe
    return Weight(name, TensorProto.FLOAT, [2], recipe)


def prefixed(prefix: str, ports: Mapping[str, gs.Tensor]) -> dict[str, gs.Tensor]:
    return {prefix + port: tensor for port, tensor in ports.items()}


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
