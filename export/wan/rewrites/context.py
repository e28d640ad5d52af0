"""What Wan's rules share: the options, and the way between diffusers' layout and the plugins'."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Literal

import numpy as np
import onnx_graphsurgeon as gs
from onnx import TensorProto

from export.rounding.precision import Layer
from export.surgery.editing import ONNX_TYPES, Editor, Shape
from export.surgery.tensors import aliases, origin, producer
from export.wan.transformer.tracing import TEXT_TOKENS, VIDEO_AXES
from thor_trt.contracts import DOMAIN, Op, WeightFormat


class WanContext(Editor):
    """diffusers holds tokens as [1, S, C] or [F, H*W, C], and the plugins as [1, F, H, W, C].

    A rule reshapes on its way in and out. `join_plugins` then drops the pairs that cancel.
    """

    def __init__(
        self,
        graph: gs.Graph,
        patch: Sequence[int],
        format_of: Callable[[str], WeightFormat],
        attention: Literal["fp8", "bf16"],
        has_gate: bool = False,
        layers: Mapping[str, Layer] | None = None,
    ) -> None:
        super().__init__(graph)
        self.patch = tuple(patch)
        self.format_of = format_of  # Takes a layer's name, such as "blocks.0.attn1.to_q".
        self.attention = attention
        self.has_gate = has_gate  # VSA's.
        self.layers = layers or {}  # For the scales of a quantised checkpoint.
        self.latents, self.timestep, self.text = graph.inputs
        self.kept_blocks = gs.Variable("kept_blocks", TensorProto.INT32, [1])
        graph.inputs.append(self.kept_blocks)
        self.grid_axes = [
            axis if step == 1 else f"({axis}//{step})"
            for axis, step in zip(VIDEO_AXES, patch, strict=True)
        ]
        self._modulations: dict[str, gs.Tensor] = {}

    def grid_sizes(self, axes: slice = slice(0, 3)) -> gs.Tensor:
        """The token grid's frames, rows and columns, or some of them."""
        steps = self.patch[axes]
        span = {"start": 2 + axes.start, "end": 2 + axes.stop}
        sizes = self.add("Shape", [self.latents], TensorProto.INT64, [len(steps)], **span)
        return self.add("Div", [sizes, self.integers(*steps)], TensorProto.INT64, [len(steps)])

    def reshape(self, x: gs.Tensor, pieces: Sequence[gs.Tensor], shape: Shape) -> gs.Tensor:
        """`pieces`, joined, give the sizes that `shape` names."""
        sizes = self.add("Concat", pieces, TensorProto.INT64, [len(shape)], axis=0)
        return self.add("Reshape", [x, sizes], x.dtype, shape)

    def on_grid(self, x: gs.Tensor) -> gs.Tensor:
        """The rows of `x` in BF16, as [1, F, H, W, C] unless they are text."""
        x, width = self.cast(x, TensorProto.BFLOAT16), x.shape[-1]
        if TEXT_TOKENS in x.shape:
            return x
        pieces = [self.integers(1), self.grid_sizes(), self.integers(width)]
        return self.reshape(x, pieces, [1, *self.grid_axes, width])

    def substitute(self, old: gs.Variable, new: gs.Tensor) -> None:
        if list(new.shape) != list(old.shape):
            lead = self.integers(1) if old.shape[0] == 1 else self.grid_sizes(slice(0, 1))
            new = self.reshape(new, [lead, self.integers(-1, *old.shape[2:])], old.shape)
        super().substitute(old, new)

    def packing_plugin(self, name: str, op: Op, x: gs.Tensor) -> dict[str, gs.Tensor]:
        """The outputs, by port, of a node whose tensors only the next plugin reads."""
        node = producer(self.plugin(name, op, {"x": x}, []))
        outputs = {
            port: gs.Variable(f"{name}.{port}", ONNX_TYPES[kind])
            for port, kind in op.outputs().items()
        }
        for port, size in zip(outputs, op.output_shapes({"x": (1, 1, 1, 1, 1)}), strict=True):
            outputs[port].shape = [*size[:2], f"{type(op).__name__}_{port}_rows", size[3]]
        node.outputs = list(outputs.values())
        return outputs

    def floats(self, name: str, *values: float) -> gs.Constant:
        return gs.Constant(name, np.array(values, np.float32))

    def modulation(self, rows: gs.Tensor) -> gs.Tensor:
        """diffusers' [G, R, C] as the plugins' [1, G, R, C], made once for all that use it."""
        if rows.name not in self._modulations:
            name = "head_modulation" if rows.shape[1] == 1 else "modulation"
            self._modulations[rows.name] = self.add(
                "Unsqueeze", [rows, self.integers(0)], TensorProto.FLOAT, [1, *rows.shape], name
            )
        return self._modulations[rows.name]

    def join_plugins(self, kept_names: set[str]) -> None:
        """Feed plugins straight from plugins. An output is named for its node, or a kept name."""
        plugins = [node for node in self.graph.nodes if node.domain == DOMAIN]
        names = {node.name: f"{node.name}.y" for node in plugins}
        # A reshape with `allowzero` states all its sizes, so any layout serves it too.
        for node in plugins + [node for node in self.graph.nodes if node.attrs.get("allowzero")]:
            for index, tensor in enumerate(list(node.inputs)):
                start = origin(tensor)
                if not start.inputs or (source := producer(start)).domain != DOMAIN:
                    continue
                for name in kept_names & {alias.name for alias in aliases(tensor)}:
                    names[source.name] = name
                if node.domain == DOMAIN or node.outputs[0].shape[-1] != tensor.shape[-1]:
                    node.inputs[index] = start
        self.graph.cleanup()
        taken = self.graph.tensors()
        for node in plugins:
            if len(node.outputs) == 1 and names[node.name] not in taken:
                node.outputs[0].name = names[node.name]
