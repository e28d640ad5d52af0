"""One block of a model as a graph of its own, to try before the long build."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass

import onnx
from onnx import helper

from engines.job import Job
from engines.profiles import Shapes
from thor_trt import contracts
from thor_trt.runtime.shapes import static_shape, tensor_types
from thor_trt.runtime.trt import baking
from thor_trt.runtime.trt.records import Profile

_BLOCK_NAME = re.compile(r"\D+\.\d+(?=[./])")  # As in "blocks.0.ffn".


@dataclass(frozen=True)
class Block:
    name: str
    model: onnx.ModelProto  # Its weights stay in the part's file.
    profile: Profile  # Of all its inputs.

    @property
    def profiles(self) -> list[Profile]:
        """As the builder takes them: of the dynamic inputs, if there are any."""
        low, high = self.profile.smallest, self.profile.largest
        dynamic = [name for name in high if low[name] != high[name]]
        ends = ({name: end[name] for name in dynamic} for end in (low, high))
        return [Profile(self.profile.label, *ends)] if dynamic else []


def first_blocks(jobs: Sequence[Job]) -> list[tuple[Job, str]]:
    """The first of each kind: two are alike if they have the same kinds of plugin in one order."""
    found: dict[tuple[type, ...], tuple[Job, str]] = {}
    for job in jobs:
        blocks: dict[str, list[type]] = {}
        for node, op in job.plugins.items():
            if name := _BLOCK_NAME.match(node):
                blocks.setdefault(name[0], []).append(type(op))
        for block, kinds in blocks.items():
            found.setdefault(tuple(kinds), (job, block))
    return list(found.values())


def cut(job: Job, name: str) -> Block:
    """The block's plugin nodes, over the range of the job's first profile."""
    whole = baking.engine_model(job.paths.onnx, embed_weights=job.embeds_weights)
    nodes = [
        node
        for node in whole.graph.node
        if node.domain == contracts.DOMAIN
        and (found := _BLOCK_NAME.match(node.name))
        and found[0] == name
    ]
    read = dict.fromkeys(tensor for node in nodes for tensor in node.input)
    written = dict.fromkeys(tensor for node in nodes for tensor in node.output)
    weights = [tensor for tensor in whole.graph.initializer if tensor.name in read]
    inputs = [x for x in read if x not in written and x not in {w.name for w in weights}]

    profile = job.profiles[0] if job.profiles else Profile("its fixed sizes", {}, {})
    low, high = (dict(tensor_types(whole, end)) for end in (profile.smallest, profile.largest))

    def value(tensor: str) -> onnx.ValueInfoProto:
        sizes = zip(
            static_shape(tensor, low[tensor]), static_shape(tensor, high[tensor]), strict=True
        )
        shape = [least if least == most else None for least, most in sizes]
        return helper.make_tensor_value_info(tensor, low[tensor].tensor_type.elem_type, shape)

    def shapes(types: dict[str, onnx.TypeProto]) -> Shapes:
        return {tensor: static_shape(tensor, types[tensor]) for tensor in inputs}

    outputs = [value(tensor) for tensor in written if tensor not in read]
    graph = helper.make_graph(nodes, name, list(map(value, inputs)), outputs, weights)
    model = helper.make_model(graph, opset_imports=whole.opset_import, ir_version=whole.ir_version)
    return Block(name, model, Profile(profile.label, shapes(low), shapes(high)))
