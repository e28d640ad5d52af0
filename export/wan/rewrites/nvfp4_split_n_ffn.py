"""The rule that makes a `Nvfp4SplitNFfn` of an FFN's two `FusedLinear` nodes."""

from __future__ import annotations

import onnx_graphsurgeon as gs

from export.surgery.editing import read_plugin
from export.surgery.patterns import Found, Rule, node, require
from export.surgery.tensors import origin, producer
from export.wan.rewrites.context import WanContext
from export.wan.rewrites.fused_linear import output_bound, prefixed, require_one_reader
from thor_trt.contracts import Nvfp4SplitNFfn

_up = node("FusedLinear", name="up", weight_format="nvfp4", norm="modulated", epilogue="gelu")
_down = node("FusedLinear", weight_format="nvfp4", norm="none", epilogue="gated_residual")


def _pattern(tensor: gs.Tensor, found: Found) -> None:
    _down(tensor, found)
    _up(read_plugin(tensor)[1]["x"], found)


def _check(found: Found, context: WanContext) -> None:
    require_one_reader(found["up"])
    (_, up), (_, down) = read_plugin(found["up"]), read_plugin(found["root"])
    require(origin(down["residual"]) is origin(up["x"]), "the residual is not the FFN's input")
    require(
        all(up[port] is down[port] for port in ("modulation_table", "modulation")),
        "the gate and the norm have different modulations",
    )


def _replace(found: Found, context: WanContext) -> None:
    root = found["root"]
    (up_op, up), (down_op, down) = read_plugin(found["up"]), read_plugin(root)
    up_name = producer(found["up"]).name
    bound_name = f"{up_name}.hidden_bound"
    if down_op.has_input_bound:
        bound = context.floats(bound_name, 0, *down["input_bound"].values)
    else:
        bound = output_bound(up, bound_name)

    ports = {**up, **prefixed("up_", up), **prefixed("down_", down), "hidden_bound": bound}
    rows = up_op.shift_row, up_op.scale_row, down_op.gate_row
    op = Nvfp4SplitNFfn(up_op.epsilon, *rows, has_input_bound=up_op.has_input_bound)
    name = up_name.partition(".net.")[0]
    context.substitute(root, context.plugin(name, op, ports, root.shape))


FFN = Rule("nvfp4_ffn", "FusedLinear", _pattern, _check, _replace)
