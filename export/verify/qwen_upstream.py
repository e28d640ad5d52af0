"""Run transformers' Qwen on the CPU, with only one layer's weights in memory at a time."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from export.qwen.config import EMBEDDING, HEAD
from export.qwen.options import Options
from export.qwen.source import Source
from export.qwen.tracing import build_on_meta, plain_functions, rotary_module
from thor_trt.definitions.matmul import ARITHMETICS, quantise_rows

_ROUNDED_ROWS = 4096  # At a time, which bounds the temporaries.


@torch.no_grad()
def run_upstream(source: Source, tokens: Sequence[int], rounding: Options | None = None) -> Tensor:
    """Logits [T, vocabulary]: in FP32, or in BF16 with plain rounding to `rounding`'s formats."""
    model = build_on_meta(source.config)
    model.model.rotary_emb = rotary_module(model)
    dtype = torch.float32 if rounding is None else torch.bfloat16
    names: dict[int, str] = {}  # Of the parameters that are loaded, by their id.

    def load(prefix: str, module: nn.Module, args: Any) -> None:
        for key, parameter in list(module.named_parameters(prefix)):
            if ".experts." in key:  # Pages that no expert is written to take no memory.
                value = torch.empty(parameter.shape, dtype=dtype)
            else:
                tied = key == HEAD and source.config.tied_head
                value = source.weights.tensor(EMBEDDING if tied else key).to(dtype)
            names[id(_assign(model, key, value))] = key

    def unload(prefix: str, module: nn.Module, args: Any, output: Any) -> None:
        for key, parameter in list(module.named_parameters(prefix)):
            del names[id(parameter)]
            _assign(model, key, parameter.to("meta"))

    def load_chosen(prefix: str, experts: Any, args: tuple[Tensor, ...]) -> None:
        for index in args[1].unique().tolist():
            gate, up, down = (
                source.weights.tensor(f"{prefix}.{index}.{name}_proj.weight")
                for name in ("gate", "up", "down")
            )
            experts.gate_up_proj[index], experts.down_proj[index] = torch.cat((gate, up)), down

    layers = [f"model.layers.{index}" for index in range(len(source.config.layers))]
    for name, module in model.named_modules():
        if name in ("model.embed_tokens", *layers, "model.norm", "lm_head"):
            module.register_forward_pre_hook(functools.partial(load, name))
            module.register_forward_hook(functools.partial(unload, name))
        elif name.endswith(".experts"):
            module.register_forward_pre_hook(functools.partial(load_chosen, name))
    with plain_functions(model), _Rounding(rounding or Options("bf16", "bf16"), names):
        return model(input_ids=torch.tensor([tokens]), use_cache=False).logits[0].float()


def _assign(model: nn.Module, key: str, value: Tensor) -> nn.Parameter:
    owner, _, name = key.rpartition(".")
    parameter = nn.Parameter(value, requires_grad=False)
    setattr(model.get_submodule(owner), name, parameter)
    return parameter


class _Rounding(TorchFunctionMode):
    """Rounds the operands of each linear layer. As in `FusedMoe`, experts take BF16 activations."""

    def __init__(self, options: Options, names: dict[int, str]) -> None:
        super().__init__()
        self._options, self._names = options, names

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func is functional.linear:
            x, weight, *rest = args
            key = self._names[id(weight if weight._base is None else weight._base)]
            weight_format = self._options.format_of(key.removesuffix(".weight"))
            if weight_format != "bf16":
                arithmetic = ARITHMETICS[weight_format][0]
                weight = _rounded(weight, arithmetic, weight.abs().max().float())
                args = (x if "expert" in key else _rounded(x, arithmetic), weight, *rest)
        return func(*args, **kwargs or {})


def _rounded(x: Tensor, arithmetic: str, bound: Tensor | None = None) -> Tensor:
    pieces = x.reshape(-1, x.shape[-1]).split(_ROUNDED_ROWS)
    rounded = [quantise_rows(rows.float(), arithmetic, bound).to(x.dtype) for rows in pieces]
    return torch.cat(rounded).view(x.shape)
