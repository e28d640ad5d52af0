"""Rules that move the norm in front of a `FusedLinear`, or the epilogue behind it, into it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import onnx_graphsurgeon as gs
from onnx import TensorProto

from export.surgery.editing import read_plugin
from export.surgery.patterns import (
    Found,
    Pattern,
    Rule,
    anything,
    node,
    ones,
    require,
    weight,
)
from export.surgery.tensors import producer
from export.wan.rewrites.context import WanContext
from export.wan.rewrites.fused_linear import require_one_reader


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
