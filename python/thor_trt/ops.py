"""Every kernel as a torch custom op.

An op takes its tensors in the contract's order, then its attributes by keyword. On a GPU it runs
the kernel; on the CPU, the definition. docs/reference/plugins/reference.md has the contracts.
"""

from __future__ import annotations

import dataclasses
import json
import re
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import guard_scalar

from thor_trt import contracts, definitions
from thor_trt.errors import Error
from thor_trt.kernels import native


@torch.compiler.assume_constant_result
def _encode(name: str, attributes: tuple[tuple[str, Any], ...], count: int) -> str:
    op = contracts.make_op(name, dict(attributes))
    if count != len(op.inputs()):
        raise Error(
            f"{name} got {count} tensors; these attributes call for {', '.join(op.inputs())}."
        )
    return json.dumps(dataclasses.asdict(op))


def _specialised(value: Any) -> Any:
    """torch.compile makes a number symbolic once it has seen two values of it."""
    return guard_scalar(value) if isinstance(value, int | float) else value


def _empty_outputs(op: contracts.Op, inputs: Sequence[Tensor]) -> list[Tensor]:
    shapes = {port: tuple(x.shape) for port, x in zip(op.inputs(), inputs, strict=True)}
    outputs = zip(op.output_shapes(shapes), op.outputs().values(), strict=True)
    return [inputs[0].new_empty(shape, dtype=getattr(torch, dtype)) for shape, dtype in outputs]


def _run_definition(op: contracts.Op, inputs: Sequence[Tensor]) -> list[Tensor]:
    name, tensors = type(op).__name__, dict(zip(op.inputs(), inputs, strict=True))
    for port, dtype in op.inputs().items():
        if tensors[port].dtype != getattr(torch, dtype):
            raise Error(
                f"{name}: {port} is {tensors[port].dtype}; these attributes call for {dtype}."
            )
    try:
        outputs = _empty_outputs(op, inputs)
        if outputs[0].numel() == 0:
            return outputs
        return [output.contiguous() for output in definitions.run(op, inputs)]
    except (RuntimeError, IndexError, ValueError) as error:
        shapes = ", ".join(f"{port} {list(x.shape)}" for port, x in tensors.items())
        raise Error(
            f"{name} cannot take {shapes}: {error}. See docs/reference/plugins/reference.md."
        ) from error


def _register(name: str) -> Callable[..., Any]:
    function_name = re.sub(r"(?<!^)(?=[A-Z])", "_", name).lower()

    def run(inputs: Sequence[Tensor], attributes: str) -> list[Tensor]:
        op = contracts.make_op(name, json.loads(attributes))
        if any(tensor.is_cuda for tensor in inputs):
            return native.run(op, inputs)
        return _run_definition(op, inputs)

    custom_op = torch.library.custom_op(
        f"{contracts.DOMAIN}::{function_name}",
        run,
        mutates_args=(),
        schema="(Tensor[] inputs, str attributes) -> Tensor[]",
    )

    @custom_op.register_fake
    def describe(inputs: Sequence[Tensor], attributes: str) -> list[Tensor]:
        return _empty_outputs(contracts.make_op(name, json.loads(attributes)), inputs)

    def call(*inputs: Tensor, **attributes: Any) -> Tensor | tuple[Tensor, ...]:
        pairs = tuple((key, _specialised(value)) for key, value in attributes.items())
        outputs = custom_op(inputs, _encode(name, pairs, len(inputs)))
        return outputs[0] if len(outputs) == 1 else tuple(outputs)

    call.__name__ = call.__qualname__ = function_name
    call.__doc__ = contracts.OPS[name].__doc__
    return call


_FUNCTIONS = {function.__name__: function for function in map(_register, contracts.OPS)}
globals().update(_FUNCTIONS)
__all__ = list(_FUNCTIONS)
