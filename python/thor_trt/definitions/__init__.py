"""Each op in plain PyTorch. These are the specifications that the kernels are tested against."""

from __future__ import annotations

import functools
import inspect
import pkgutil
from collections.abc import Callable, Sequence
from importlib import import_module

from torch import Tensor

from thor_trt import contracts


@functools.cache
def _definitions() -> dict[str, Callable[..., list[Tensor]]]:
    """By the op's name. That of `FusedLinear` is the function `fused_linear`, in any file here."""
    ops = {name.lower(): name for name in contracts.OPS}
    modules = (import_module(x.name) for x in pkgutil.iter_modules(__path__, f"{__name__}."))
    return {
        op: function
        for module in modules
        for name, function in inspect.getmembers(module, inspect.isfunction)
        if (op := ops.get(name.replace("_", "")))
    }


def run(op: contracts.Op, inputs: Sequence[Tensor], arithmetic: str | None = None) -> list[Tensor]:
    """The outputs of `op` for `inputs` in the contract's order, on the inputs' device.

    `arithmetic` is a tactic's (docs/reference/plugins.md), or "exact" for unrounded activations.
    The default is Thor's.
    """
    tensors = dict(zip(op.inputs(), inputs, strict=True))
    return _definitions()[type(op).__name__](op, tensors, arithmetic)
