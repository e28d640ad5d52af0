"""Grow a graph with one block of each kind into a graph of many."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import onnx_graphsurgeon as gs

from export.surgery.tensors import downstream, upstream
from export.surgery.weights import Weight


def repeat_block(graph: gs.Graph, count: int, boundary: Callable[[int], str], prefix: str) -> None:
    repeat_blocks(graph, [0] * count, boundary, prefix)


def repeat_blocks(
    graph: gs.Graph, kinds: Sequence[int], boundary: Callable[[int], str], prefix: str
) -> None:
    """Chain copies of blocks. Kind k is the nodes from the tensor `boundary(k)` to the next.

    Copy i has the weights `{prefix}.i.*` for `{prefix}.k.*`, and its nodes are named likewise.
    What depends on neither the block's input nor its weights is computed once.
    """
    tensors = graph.tensors()
    ends = [tensors[boundary(kind)] for kind in range(max(kinds) + 2)]
    blocks = []
    for kind, first in enumerate(ends[:-1]):
        weights = [x for name, x in tensors.items() if name.startswith(f"{prefix}.{kind}.")]
        inside = downstream([first, *weights], through_shapes=True) & upstream([ends[kind + 1]])
        inside.discard(first.name)
        blocks.append(
            (weights, [n for n in graph.nodes if any(t.name in inside for t in n.outputs)])
        )
    followers = list(ends[-1].outputs)

    stream = ends[0]
    for index, kind in enumerate(kinds):
        scope, last, (weights, nodes) = f"{prefix}.{index}.", ends[kind + 1], blocks[kind]
        copies = {ends[kind].name: stream}
        for weight in weights:
            name = scope + weight.name.removeprefix(f"{prefix}.{kind}.")
            copies[weight.name] = Weight(name, weight.data_type, weight.shape)
        for node in nodes:
            for tensor in node.outputs:
                name = boundary(index + 1) if tensor is last else scope + tensor.name
                copies[tensor.name] = gs.Variable(name, tensor.dtype, tensor.shape)
            inputs = [copies.get(tensor.name, tensor) for tensor in node.inputs]
            outputs = [copies[tensor.name] for tensor in node.outputs]
            graph.nodes.append(
                gs.Node(node.op, scope + node.name, dict(node.attrs), inputs, outputs, node.domain)
            )
        stream = copies[last.name]

    for node in followers:
        node.inputs = [stream if tensor is ends[-1] else tensor for tensor in node.inputs]
    for _, nodes in blocks:  # The copies took the originals' names, so these must go now.
        for node in nodes:
            node.inputs.clear()
            node.outputs.clear()
    graph.cleanup().toposort()
