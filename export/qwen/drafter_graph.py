"""The drafter's graph: norm(layer(fc([norm(embedding of the next token), norm(hidden)]))).

transformers has no such model. Its layer, last norm and head are those of a model of one layer, so
they are traced and fused as the decoder's are. The rest is added node by node.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import onnx_graphsurgeon as gs
from onnx import TensorProto

from export.qwen.config import EMBEDDING, HEAD, Config
from export.qwen.derived import Derived
from export.qwen.drafter import FC_INPUTS, shares_head
from export.qwen.graph import add_hidden, cut_padding, finish, free_sizes, fuse
from export.qwen.options import DRAFT_HEAD, MTP, Options
from export.qwen.rewrites.context import BATCH_AXIS, QwenContext
from export.qwen.tracing import layer_boundary, trace
from export.rounding.precision import Layer
from export.surgery.editing import Shape
from export.surgery.plan import Plan
from export.surgery.tensors import downstream, producer
from export.surgery.weights import Weight
from thor_trt.contracts import FusedLinear

_BF16, _INT32 = TensorProto.BFLOAT16, TensorProto.INT32


def build_drafter_plan(
    config: Config, options: Options, layers: Mapping[str, Layer] | None = None
) -> tuple[Plan, dict[str, Derived]]:
    """As `build_plan`. The weights that it shares with the decoder have the decoder's names."""
    graph, layers = trace(config, [config.drafter_layer]), layers or {}
    config = replace(config, layers=(config.drafter_layer,))
    if own_head := not shares_head(options, layers):
        vocabulary = options.draft_vocabulary or config.vocabulary
        config = replace(config, vocabulary=vocabulary, tied_head=False)
    _rename_weights(graph, config, own_head)
    context = QwenContext(graph, config, options, layers)
    fuse(context)
    graph.cleanup()
    free_sizes(graph)
    _mix_in_hidden(context)
    _keep_last_tokens(context)
    add_hidden(context, "draft_hidden")
    _add_drafts(context)
    return finish(context, layers)


def _rename_weights(graph: gs.Graph, config: Config, own_head: bool) -> None:
    renamed = {}
    for name, old in graph.tensors().items():
        if name == HEAD and own_head:
            renamed[name] = Weight(f"{DRAFT_HEAD}.weight", _BF16, (config.vocabulary, config.width))
        elif isinstance(old, Weight) and name not in (EMBEDDING, HEAD):
            renamed[name] = Weight(MTP + name.removeprefix("model."), old.data_type, old.shape)
    for node in graph.nodes:
        node.inputs = [renamed.get(tensor.name, tensor) for tensor in node.inputs]


def _mix_in_hidden(context: QwenContext) -> None:
    embedding, width = context.graph.tensors()[layer_boundary(0)], context.config.width
    readers = list(embedding.outputs)
    hidden = gs.Variable("hidden", _BF16, embedding.shape)
    context.graph.inputs.insert(1, hidden)
    mixed = None
    for name, x in zip(FC_INPUTS, (embedding, hidden), strict=True):
        layer = context.layer(node := f"{MTP}fc_{name}")
        gain = context.gain(Weight(f"{MTP}pre_fc_norm_{name}.weight", _BF16, [width]))
        ports = {"x": x, "norm_weight": gain, "residual": mixed}
        ports |= context.matrix(node, [f"{node}.weight"], layer, width, width)
        op = FusedLinear(
            layer.weight_format, has_bias=0, norm="rms", epsilon=context.config.epsilon
        )
        op = op if mixed is None else replace(op, epilogue="residual")
        mixed = context.plugin(node, op, ports, x.shape)
    _redirect(readers, embedding, mixed)


def _keep_last_tokens(context: QwenContext) -> None:
    """The others only fill the caches, so they need neither the MLP nor the head."""
    graph, width = context.graph, context.config.width
    (stream,) = next(x for x in graph.nodes if x.name.endswith("self_attn.o_proj")).outputs
    readers, later = list(stream.outputs), downstream([stream]) - {stream.name}
    for name, tensor in graph.tensors().items():
        if name in later:
            tensor.shape = [BATCH_AXIS, 1, tensor.shape[2]]
    shape: Shape = [BATCH_AXIS, 1, width]
    inputs = [context.counts["lengths"], context.integers(1, 2)]
    lengths = context.add("Unsqueeze", inputs, _INT32, [BATCH_AXIS, 1, 1])
    ones = gs.Constant("ones", np.ones((1, 1, width), np.int32))
    # A row of padding gets its first token.
    last = context.add(
        "Sub", [context.add("Max", [lengths, ones], _INT32, shape), ones], _INT32, shape
    )
    _redirect(readers, stream, context.add("GatherElements", [stream, last], _BF16, shape, axis=1))


def _add_drafts(context: QwenContext) -> None:
    """The outputs that the next draft takes as its inputs."""
    logits, width = context.graph.outputs[0], context.config.width
    head = producer(logits)
    inputs = [head.inputs[0], context.integers(1)]
    head.inputs[0] = context.add("Squeeze", inputs, _BF16, [BATCH_AXIS, width])
    logits.shape = [BATCH_AXIS, context.config.vocabulary]
    cut_padding(context)
    wide = context.cast(logits, TensorProto.FLOAT)
    best = context.add("ArgMax", [wide], TensorProto.INT64, [BATCH_AXIS, 1], axis=1)
    ids = context.add("Cast", [best], _INT32, best.shape, "draft_ids", to=_INT32)
    counts = [context.counts["positions"], context.counts["lengths"]]
    positions = context.add("Add", counts, _INT32, [BATCH_AXIS], "draft_positions")
    logits, hidden, *states = context.graph.outputs
    context.graph.outputs = [ids, hidden, positions, logits, *states]


def _redirect(readers: list[gs.Node], old: gs.Tensor, new: gs.Tensor) -> None:
    for reader in readers:
        reader.inputs = [new if tensor is old else tensor for tensor in reader.inputs]
