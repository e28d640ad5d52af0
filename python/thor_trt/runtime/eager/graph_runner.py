"""Run an ONNX graph node by node. It is no compiler: whatever costs time belongs in a plugin."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import onnx
import torch
from torch import Tensor

from thor_trt import contracts
from thor_trt.bundle.onnx_files import node_attributes
from thor_trt.errors import Error
from thor_trt.runtime.eager.chains import CHAIN_OPS, fuse_chains
from thor_trt.runtime.eager.initializers import read_inline
from thor_trt.runtime.eager.standard_ops import STANDARD_OPS

RunPlugin = Callable[..., Sequence[Tensor]]  # Takes an op and its inputs.


@dataclass(frozen=True)
class _Step:
    node: onnx.NodeProto
    call: Callable[..., Tensor | Sequence[Tensor]]
    last_uses: frozenset[str]  # Dropped once the step has run.
    into: Mapping[int, str]  # For an output that is written in place, the input that holds it.


class GraphRunner:
    """Computes `outputs` from `inputs`: by default the graph's own, else any of its tensors.

    `weights` holds, on `device`, the initializers that the model does not hold inline. Only those
    between the inputs and the outputs are needed. `run_plugin` is `definitions.run` or
    `native.run`. `updated` maps outputs of plugins to the inputs that they overwrite; such a plugin
    is also given `into`, as `native.run` takes it.
    """

    def __init__(
        self,
        model: onnx.ModelProto,
        weights: Mapping[str, Tensor],
        run_plugin: RunPlugin,
        device: str = "cpu",
        inputs: Sequence[str] | None = None,
        outputs: Sequence[str] | None = None,
        updated: Mapping[str, str] | None = None,
    ) -> None:
        graph, updated = model.graph, updated or {}
        self.states = list(updated.values())
        self.device = device
        self.inputs = [value.name for value in graph.input] if inputs is None else list(inputs)
        self.outputs = [value.name for value in graph.output] if outputs is None else list(outputs)

        self._steps: list[_Step] = []
        given = {"", *self.inputs}
        needed = {*self.outputs, *updated} - given
        for node in reversed(fuse_chains(graph, given)):
            if needed.isdisjoint(node.output):
                continue
            last_uses = frozenset({*node.input, *node.output} - needed - given)
            into = {index: updated[x] for index, x in enumerate(node.output) if x in updated}
            self._steps.append(_Step(node, _bind(node, run_plugin), last_uses, into))
            needed = (needed | set(node.input)) - set(node.output) - given
        self._steps.reverse()

        inline = {tensor.name: tensor for tensor in graph.initializer if tensor.raw_data}
        if missing := sorted(needed - inline.keys() - weights.keys()):
            raise Error(
                f"the graph cannot compute {', '.join(self.outputs)} without {missing[0]}. "
                "Give it as an input or a weight."
            )
        self._constants = {
            name: weights[name] if name in weights else _constant(inline[name], device)
            for name in needed
        }

    @torch.no_grad()
    def __call__(self, inputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
        values = self._constants | {name: inputs[name] for name in self.inputs}
        for step in self._steps:
            try:
                _run_step(step, values)
            except torch.OutOfMemoryError:
                raise
            except (RuntimeError, ValueError, TypeError, LookupError, ArithmeticError) as error:
                raise Error(
                    f"the {step.node.op_type} node {step.node.name!r} failed: {error}. If the "
                    "bundle was changed or damaged, export it again."
                ) from error
        return {name: values[name] for name in self.outputs}


def _run_step(step: _Step, values: dict[str, Tensor]) -> None:
    options = {"into": {i: values[name] for i, name in step.into.items()}} if step.into else {}
    results = step.call(*(values[name] if name else None for name in step.node.input), **options)
    values.update(
        zip(step.node.output, [results] if isinstance(results, Tensor) else results, strict=True)
    )
    for name in step.last_uses:
        del values[name]


def _constant(tensor: onnx.TensorProto, device: str) -> Tensor:
    value = read_inline(tensor)
    return value if value.dtype == torch.int64 else value.to(device)


def _bind(node: onnx.NodeProto, run_plugin: RunPlugin) -> Callable[..., Tensor | Sequence[Tensor]]:
    attributes = node_attributes(node)
    if node.domain == contracts.DOMAIN:
        version = attributes.get("plugin_version")
        if version != contracts.PLUGIN_VERSION:
            raise Error(
                f"{node.name} needs version {version} of {node.op_type}, and this release has "
                f"version {contracts.PLUGIN_VERSION}. Export the bundle again with this release."
            )
        op = contracts.make_op(node.op_type, attributes)
        return lambda *inputs, **options: run_plugin(
            op, [x.contiguous() for x in inputs], **options
        )
    call = STANDARD_OPS.get(node.op_type) or CHAIN_OPS.get(node.op_type)
    if node.domain or not call:
        raise Error(
            f"this release cannot run the op {node.op_type} (node {node.name}). "
            "Export the bundle again with this release."
        )
    return functools.partial(call, **attributes)
