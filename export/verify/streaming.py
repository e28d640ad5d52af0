"""Runs a model that lives on the meta device, with one module's weights in memory at a time."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn


def stream_weights(model: nn.Module, load: Callable[[str, torch.dtype], Tensor]) -> None:
    """A module's weights are read as it starts and dropped as it ends."""

    def fill(prefix: str, empty: Mapping[str, nn.Parameter], module: nn.Module, *_: Any) -> None:
        for name, parameter in empty.items():
            setattr(module, name, nn.Parameter(load(prefix + name, parameter.dtype), False))

    def drop(empty: Mapping[str, nn.Parameter], module: nn.Module, *_: Any) -> None:
        for name, parameter in empty.items():
            setattr(module, name, parameter)

    for path, module in model.named_modules():
        if empty := dict(module.named_parameters(recurse=False)):
            module.register_forward_pre_hook(functools.partial(fill, path and f"{path}.", empty))
            module.register_forward_hook(functools.partial(drop, empty))
