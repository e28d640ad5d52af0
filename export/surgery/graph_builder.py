"""Writes a graph node by node, for the parts that are not traced."""

from __future__ import annotations

import copy
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import asdict
from typing import Any

import numpy as np
import onnx
from onnx import NodeProto, TensorProto, helper, numpy_helper
from torch import Tensor

from export.surgery.editing import ONNX_TYPES, PLUGIN_IDENTITY
from export.surgery.lowering import DEPLOYED_OPSET, lower
from export.surgery.plan import Copied, Plan
from thor_trt import contracts
from thor_trt.contracts import Shape

BF16, FP32 = TensorProto.BFLOAT16, TensorProto.FLOAT


def plugin_node(
    name: str, op: contracts.Op, inputs: Mapping[str, str], outputs: Mapping[str, str]
) -> NodeProto:
    """Its tensors are given by port."""
    tensors = [inputs[port] for port in op.inputs()], [outputs[port] for port in op.outputs()]
    attributes = asdict(op) | PLUGIN_IDENTITY
    return helper.make_node(type(op).__name__, *tensors, name, None, contracts.DOMAIN, **attributes)


class GraphBuilder:
    """Tensors are known by their names. `shapes` collects what the checkpoint must hold."""

    def __init__(self, name: str) -> None:
        self.shapes: dict[str, Shape] = {}
        self._graph = onnx.GraphProto(name=name)
        self._recipes: dict[str, Copied] = {}
        self._integers: dict[tuple[int, ...], str] = {}
        self._counts: Counter[str] = Counter()

    @property
    def nodes(self) -> Sequence[NodeProto]:
        return list(self._graph.node)

    def set_nodes(self, nodes: Iterable[NodeProto]) -> None:
        """In their own order, except that each waits for its inputs."""
        graph, waiting = self._graph, [copy.copy(node) for node in nodes]
        known = {tensor.name for tensor in (*graph.input, *graph.initializer)}
        del graph.node[:]
        while waiting:
            ready = next(i for i, node in enumerate(waiting) if known.issuperset(node.input))
            graph.node.append(waiting.pop(ready))
            known.update(graph.node[-1].output)
        for index in reversed(range(len(graph.value_info))):
            if graph.value_info[index].name not in known:
                del graph.value_info[index]

    def input(self, name: str, dtype: int, shape: Sequence[int | str]) -> str:
        self._graph.input.append(helper.make_tensor_value_info(name, dtype, shape))
        return name

    def output(self, name: str, x: str, shape: Sequence[int | str], dtype: int = BF16) -> None:
        """Renames `x`, the result of the latest node."""
        assert self._graph.node[-1].output == [x]
        self._graph.node[-1].output[0] = name
        self._graph.output.append(helper.make_tensor_value_info(name, dtype, shape))

    def weight(
        self,
        keys: str | Sequence[str],
        stored: Shape,
        dtype: int = BF16,
        view: Shape = (),
        arrange: Callable[[Tensor], Tensor] | None = None,
    ) -> str:
        """Tensors of the shape `stored`, joined along axis 0, and seen as `view` if it is given."""
        first, *others = [keys] if isinstance(keys, str) else keys
        name = f"{first}.joined" if others else first
        if name not in self._recipes:
            self.shapes |= dict.fromkeys((first, *others), stored)
            self._recipes[name] = Copied(name, (first, *others), arrange)
            sizes = view or (stored[0] * (1 + len(others)), *stored[1:])
            self._graph.initializer.add(name=name, data_type=dtype, dims=sizes)
        return name

    def constant(self, values: np.ndarray) -> str:
        name = self._new_name("constant")
        self._graph.initializer.append(numpy_helper.from_array(values, name))
        return name

    def integers(self, *values: int) -> str:
        if values not in self._integers:
            self._integers[values] = self.constant(np.array(values, np.int64))
        return self._integers[values]

    def add(self, op: str, *inputs: str, **attributes: Any) -> str:
        name = self._new_name(op)
        self._graph.node.append(helper.make_node(op, inputs, [name], name, **attributes))
        return name

    def plugin(self, op: contracts.Op, ports: Mapping[str, str]) -> str:
        graph, y = self._graph, self._new_name(type(op).__name__)
        graph.node.append(plugin_node(y, op, ports, dict.fromkeys(op.outputs(), y)))
        inputs = graph.node[-1].input
        typed = (*graph.value_info, *graph.input, *graph.output, *graph.initializer)
        described = {value.name for value in typed}
        types = [*op.inputs().values(), *op.outputs().values()]
        for name, dtype in dict(zip([*inputs, y], types, strict=True)).items():
            if name not in described:
                value = helper.make_tensor_value_info(name, ONNX_TYPES[dtype], None)
                self._graph.value_info.append(value)
        return y

    def cast(self, x: str, dtype: int) -> str:
        return self.add("Cast", x, to=dtype)

    def transpose(self, x: str, *order: int) -> str:
        return self.add("Transpose", x, perm=order)

    def reshape(self, x: str, *sizes: int | str) -> str:
        """A size is a number (0 keeps that of `x`), or a tensor that holds some."""
        numbers = [size for size in sizes if isinstance(size, int)]
        if len(numbers) == len(sizes):
            return self.add("Reshape", x, self.integers(*numbers))
        pieces = [self.integers(size) if isinstance(size, int) else size for size in sizes]
        return self.add("Reshape", x, self.add("Concat", *pieces, axis=0))

    def slice(self, x: str, axis: int, start: int, stop: int) -> str:
        return self.add("Slice", x, *(self.integers(value) for value in (start, stop, axis)))

    def rms_norm(self, x: str, gain: str, axis: int, epsilon: float) -> str:
        """Opset 22 has no node for it. The torch backends know this chain, and run one kernel."""
        wide = self.cast(x, FP32)
        mean = self.add("ReduceMean", self.add("Mul", wide, wide), self.integers(axis))
        root = self.add("Sqrt", self.add("Add", mean, self.constant(np.array(epsilon, np.float32))))
        return self.add("Mul", self.cast(self.add("Div", wide, root), BF16), gain)

    def plan(self) -> Plan:
        opsets = [helper.make_opsetid("", DEPLOYED_OPSET)]
        if any(node.domain for node in self._graph.node):
            opsets.append(helper.make_opsetid(contracts.DOMAIN, 1))
        model = helper.make_model(self._graph, opset_imports=opsets)
        plan = Plan(model, tuple(self._recipes.values()))
        lower(plan)
        return plan

    def _new_name(self, stem: str) -> str:
        self._counts[stem] += 1
        return f"{stem}.{self._counts[stem]}"
