"""Grow a graph of one block into a graph of many."""

from __future__ import annotations

from collections.abc import Callable

import onnx_graphsurgeon as gs

from export.surgery.tensors import downstream, upstream
from export.surgery.weights import Weight


def repeat_block(graph: gs.Graph, count: int, boundary: Callable[[int], str], prefix: str) -> None:
    """Chain `count` copies of the nodes from the tensor `boundary(0)` to `boundary(1)`.

    Copy i has the weights `{prefix}.i.*` for `{prefix}.0.*`, and its nodes are named likewise.
    What depends on neither the block's input nor its weights is computed once.
    """
    tensors = graph.tensors()
    first, last = tensors[boundary(0)], tensors[boundary(1)]
    own = f"{prefix}.0."
    weights = [tensor for name, tensor in tensors.items() if name.startswith(own)]
    inside = downstream([first, *weights], through_shapes=True) & upstream([last])
    nodes = [n for n in graph.nodes if any(t.name in inside and t is not first for t in n.outputs)]
    followers = list(last.outputs)

    stream = first
    for index in range(count):
        scope = f"{prefix}.{index}."
        copies = {first.name: stream}
        for weight in weights:
            name = scope + weight.name.removeprefix(own)
            copies[weight.name] = Weight(name, weight.data_type, weight.shape)
        for node in nodes:
            for tensor in node.outputs:
                name = boundary(index + 1) if tensor is last else scope + tensor.name
                copies[tensor.name] = gs.Variable(name, tensor.dtype, tensor.shape)
            inputs = [copies.get(tensor.name, tensor) for tensor in node.inputs]
            outputs = [copies[tensor.name] for tensor in node.outputs]
            graph.nodes.append(
                gs.Node(node.op, scope + node.name, dict(node.attrs), inputs, outputs)
            )
        stream = copies[last.name]

    for node in followers:
        node.inputs = [stream if tensor is last else tensor for tensor in node.inputs]
    for node in nodes:  # The copies took the originals' names, so these must go now.
        node.inputs.clear()
        node.outputs.clear()
    graph.cleanup().toposort()
