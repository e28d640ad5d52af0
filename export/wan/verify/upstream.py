"""diffusers' Wan transformer as the yardstick, exact or plainly rounded."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from export.rounding.precision import Layer
from export.verify.streaming import stream_weights
from export.wan.options import Options, attention_arithmetic
from export.wan.source.part import Part
from export.wan.transformer.precision import calibrate, choose_layers
from export.wan.transformer.tracing import add_gates, build_on_meta, rope_module
from export.wan.verify.vsa_processor import VsaProcessor
from thor_trt import formats
from thor_trt.contracts import WeightFormat
from thor_trt.models.wan_names import GATE


def plainly_rounded(x: Tensor, number_format: WeightFormat, bound: float | None = None) -> Tensor:
    """To the nearest value, with one global scale: from `bound`, or the largest magnitude."""
    if number_format == "bf16":
        return x
    rows = x.float().reshape(-1, x.shape[-1])
    largest = rows.new_tensor(bound) if bound else rows.abs().max()
    largest = largest.clamp(min=torch.finfo(torch.float32).tiny ** 0.5)
    if number_format == "fp8":
        scale = largest / formats.E4M3_MAX
        rounded = formats.round_to_e4m3(rows / scale)
    else:
        scale = largest / (formats.E4M3_MAX * formats.E2M1_MAX)
        rounded = formats.decode_nvfp4(*formats.encode_nvfp4(rows / scale))
    return (rounded * scale).reshape(x.shape).to(x.dtype)


@torch.no_grad()
def run_exact(
    part: Part,
    inputs: Mapping[str, Tensor],
    device: str,
    *,
    bf16_weights: bool = False,
    vsa_sparsity: float = 0.0,
) -> Tensor:
    """In FP32. `bf16_weights` first rounds the weights that diffusers would load in BF16."""

    def load(key: str, dtype: torch.dtype) -> Tensor:
        stored = part.tensor(key).to(device)
        return (stored.to(dtype) if bf16_weights else stored).float()

    model = _streamed_model(part, load, device, inputs, vsa_sparsity)
    return model(**{name: x.to(device).float() for name, x in inputs.items()}).sample.cpu()


@torch.no_grad()
def run_rounded(
    part: Part,
    inputs: Mapping[str, Tensor],
    device: str,
    options: Options,
    vsa_sparsity: float = 0.0,
) -> Tensor:
    """In BF16, with the operands of linear layers and attention rounded where an export does."""
    layers = calibrate(choose_layers(part, options), part.weights)

    def round_input(layer: Layer, _: nn.Module, args: tuple[Tensor]) -> Tensor:
        return plainly_rounded(args[0], layer.weight_format, layer.input_bound)

    def load(key: str, dtype: torch.dtype) -> Tensor:
        weight = part.tensor(key).to(device, dtype)
        layer = layers.get(key.removesuffix(".weight"))
        return plainly_rounded(weight, layer.weight_format) if layer and layer.rounded else weight

    model = _streamed_model(part, load, device, inputs, vsa_sparsity)
    for name, layer in layers.items():
        model.get_submodule(name).register_forward_pre_hook(functools.partial(round_input, layer))
    cross = attention_arithmetic(options.attention, options.precision)
    mode = _RoundedAttention()
    for block in model.blocks:
        mode.watch(block.attn1, "fp8" if options.attention == "mxfp8" else cross)
        mode.watch(block.attn2, cross)
    with mode:
        sample = model(**{name: x.to(device) for name, x in inputs.items()}).sample
    return sample.float().cpu()


def _streamed_model(
    part: Part,
    load: Callable[[str, torch.dtype], Tensor],
    device: str,
    inputs: Mapping[str, Tensor],
    vsa_sparsity: float = 0.0,
) -> Any:
    model = build_on_meta(part.config)
    model.rope = rope_module(model).to(device)
    if part.has_gate:
        add_gates(model)
    if part.has_gate or vsa_sparsity:
        sizes = zip(inputs["hidden_states"].shape[2:], part.config["patch_size"], strict=True)
        grid = [size // step for size, step in sizes]
        for block in model.blocks:
            block.attn1.set_processor(VsaProcessor(grid, getattr(block, GATE, None), vsa_sparsity))
    stream_weights(model, load)
    return model


class _RoundedAttention(TorchFunctionMode):
    """Rounds Q, K and V after norm and RoPE, where no module's hook can reach them."""

    _format: WeightFormat = "bf16"

    def watch(self, attention: nn.Module, number_format: WeightFormat) -> None:
        attention.register_forward_pre_hook(lambda *_: setattr(self, "_format", number_format))

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = dict(kwargs or {})
        if func is nn.functional.scaled_dot_product_attention:
            kwargs |= dict(zip(("query", "key", "value"), args, strict=False))
            for name in ("query", "key", "value"):
                kwargs[name] = plainly_rounded(kwargs[name], self._format)
            args = ()
        return func(*args, **kwargs)
