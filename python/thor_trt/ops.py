"""Every kernel as a torch custom op.

An op takes its tensors in the contract's order, then its attributes by keyword. On a GPU it runs
the kernel; on the CPU, the definition. docs/plugins.md has the contracts.
"""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from thor_trt import contracts, definitions, native
from thor_trt.errors import Error


@torch.compiler.assume_constant_result
def _encode(name: str, attributes: tuple[tuple[str, Any], ...], count: int) -> str:
    ports = contracts.make_op(name, dict(attributes)).inputs()
    if count != len(ports):
        raise Error(f"{name} got {count} tensors; these attributes call for {', '.join(ports)}.")
    return json.dumps(dict(attributes))


def _register(name: str) -> Callable[..., Any]:
    function_name = re.sub(r"(?<!^)(?=[A-Z])", "_", name).lower()

    def run(inputs: Sequence[Tensor], attributes: str) -> list[Tensor]:
        op = contracts.make_op(name, json.loads(attributes))
        if any(tensor.is_cuda for tensor in inputs):
            return native.run(op, inputs)
        return [output.contiguous() for output in definitions.run(op, inputs)]

    custom_op = torch.library.custom_op(
        f"{contracts.DOMAIN}::{function_name}",
        run,
        mutates_args=(),
        schema="(Tensor[] inputs, str attributes) -> Tensor[]",
    )

    @custom_op.register_fake
    def describe(inputs: Sequence[Tensor], attributes: str) -> list[Tensor]:
        op = contracts.make_op(name, json.loads(attributes))
        shapes = {port: tuple(x.shape) for port, x in zip(op.inputs(), inputs, strict=True)}
        outputs = zip(op.output_shapes(shapes), op.outputs().values(), strict=True)
        return [inputs[0].new_empty(shape, dtype=getattr(torch, dtype)) for shape, dtype in outputs]

    def call(*inputs: Tensor, **attributes: Any) -> Tensor | tuple[Tensor, ...]:
        outputs = custom_op(inputs, _encode(name, tuple(attributes.items()), len(inputs)))
        return outputs[0] if len(outputs) == 1 else tuple(outputs)

    call.__name__ = call.__qualname__ = function_name
    call.__doc__ = contracts.OPS[name].__doc__
    return call


_FUNCTIONS = {function.__name__: function for function in map(_register, contracts.OPS)}
globals().update(_FUNCTIONS)
__all__ = list(_FUNCTIONS)
