"""The cost of one node, and of every plugin node in a graph."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import onnx

from thor_trt import contracts
from thor_trt.bundle.shapes import Shapes, plugin_op, static_shape, tensor_types
from thor_trt.costs import attention, linear, stateful
from thor_trt.costs.counting import THOR, Call, Cost

_COUNTERS: dict[type[contracts.Op], Callable[[Any, Call], Cost]] = {
    contracts.FusedLinear: linear.fused_linear,
    contracts.Nvfp4SplitNFfn: linear.nvfp4_split_n_ffn,
    contracts.Fp8DualGemm: linear.fp8_dual_gemm,
    contracts.FusedMoe: linear.fused_moe,
    contracts.SparseAttention: attention.sparse_attention,
    contracts.ProjectedAttention: attention.projected_attention,
    contracts.QkNormRope: attention.qk_norm_rope,
    contracts.Mxfp8Pack: attention.mxfp8_pack,
    contracts.Mxfp8Attention: attention.mxfp8_attention,
    contracts.Vsa64Tile: attention.vsa64_tile,
    contracts.VsaAttention: attention.vsa_attention,
    contracts.GatedDeltaNet: stateful.gated_delta_net,
    contracts.GatedAttention: stateful.gated_attention,
}


def cost_of(call: Call) -> Cost:
    return _COUNTERS[type(call.op)](call.op, call)


def plugin_calls(model: onnx.ModelProto, inputs: Shapes, kept_blocks: int = 0) -> dict[str, Call]:
    """On Thor, by node name, when the graph's dynamic inputs have these shapes."""
    types, calls = dict(tensor_types(model, inputs)), {}
    for node in model.graph.node:
        if node.domain == contracts.DOMAIN:
            op = plugin_op(node)
            ports = zip(op.inputs(), node.input, strict=True)
            shapes = {port: static_shape(name, types[name]) for port, name in ports}
            calls[node.name] = Call(op, shapes, THOR, kept_blocks)
    return calls
