"""Makes each `VideoActivation` the end of the op that feeds it, which saves a pass over memory."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, replace
from typing import Any

from onnx import NodeProto

from export.surgery.graph_builder import GraphBuilder, plugin_node
from thor_trt.bundle.shapes import plugin_op
from thor_trt.contracts import DOMAIN, VideoActivation
from thor_trt.contracts.video import VideoOp

# How both ops end, in order: each stage's attribute, and its value if the stage is left out.
_STAGES = {"residual": "none", "activation": "none", "has_cache": 0}


@dataclass
class _Step:
    name: str
    op: VideoOp
    inputs: dict[str, str]  # Tensors, by port.
    outputs: dict[str, str]

    @property
    def stages(self) -> dict[str, Any]:
        values = {key: getattr(self.op, key) for key in _STAGES}
        return {key: value for key, value in values.items() if value != _STAGES[key]}

    def can_take(self, ending: _Step, only_reader: bool) -> bool:
        order = list(_STAGES).index
        if max(map(order, self.stages), default=-1) >= min(map(order, ending.stages)):
            return False
        if ending.op.residual != "none":
            return only_reader and ending.op.residual in ("plain", "ring")
        return only_reader or self.op.activation == "none"  # The others then read its sums.

    def take(self, ending: _Step, only_reader: bool) -> None:
        keeps_sums = self.op.keeps_sums or int(not only_reader)
        self.inputs = ending.inputs | self.inputs
        self.outputs = {
            "sums": self.outputs["sums" if self.op.keeps_sums else "y"]
        } | ending.outputs
        self.op = replace(self.op, **ending.stages, keeps_sums=keeps_sums)


def fuse_endings(graph: GraphBuilder) -> None:
    readers = Counter(name for node in graph.nodes for name in node.input)
    makers: dict[str, _Step] = {}  # By the name of their y.
    kept: list[NodeProto | _Step] = []
    for node in graph.nodes:
        if node.domain != DOMAIN:
            kept.append(node)
            continue
        step = _step_of(node)
        x = step.inputs["x"]
        maker = makers.get(x) if isinstance(step.op, VideoActivation) else None
        if maker and maker.can_take(step, readers[x] == 1):
            maker.take(step, readers[x] == 1)
            step = makers.pop(x)
        else:
            kept.append(step)
        if "y" in step.outputs:
            makers[step.outputs["y"]] = step
    graph.set_nodes(
        plugin_node(x.name, x.op, x.inputs, x.outputs) if isinstance(x, _Step) else x for x in kept
    )


def _step_of(node: NodeProto) -> _Step:
    op = plugin_op(node)
    assert isinstance(op, VideoOp)
    inputs = dict(zip(op.inputs(), node.input, strict=True))
    return _Step(node.name, op, inputs, dict(zip(op.outputs(), node.output, strict=True)))
