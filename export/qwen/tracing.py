"""Trace transformers' text model without weights.

One layer of each kind is traced, on a prompt of a fixed size with no cache. Surgery replaces all
that depends on that size, and brings in the state.
"""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any
from unittest import mock

import onnx
import onnx_graphsurgeon as gs
import torch
import transformers
from torch import Tensor, nn

from export.qwen.config import DENSE_3_5, MOE_3_5, NEXT, Config, Layer
from export.surgery.repeat import repeat_blocks
from export.surgery.tracing import named, trace_without_weights
from export.surgery.weights import import_graph

BATCH, TOKENS = 2, 23
LAYERS = "model.layers"
DELTA_RULE, EXPERTS = "DeltaRule", "Experts"  # Nodes that stand for loops, which cannot be traced.

_DOMAIN = "transformers"
_CLASSES = {
    NEXT: "Qwen3NextForCausalLM",
    DENSE_3_5: "Qwen3_5ForCausalLM",
    MOE_3_5: "Qwen3_5MoeForCausalLM",
}


def layer_boundary(index: int) -> str:
    """The name of the tensor that enters layer `index` and leaves the one before."""
    return f"stream.{index}"


def build_on_meta(config: Config) -> Any:
    """transformers' causal language model in FP32, with a head that is never tied."""
    model_class = getattr(transformers, _CLASSES[config.family])
    stored = replace(config, tied_head=False).to_transformers()
    del stored["model_type"]
    choices = {"attn_implementation": "sdpa", "experts_implementation": "eager"}
    with torch.device("meta"):
        model = model_class(model_class.config_class(**stored, **choices))
    return model.eval().requires_grad_(False)


def rotary_module(model: Any) -> nn.Module:
    """With real frequencies, which no checkpoint holds."""
    return type(model.model.rotary_emb)(model.config)


def plain_functions(model: Any, **substitutes: Callable[..., Any]) -> AbstractContextManager[Any]:
    """Where fla or causal_conv1d is installed, transformers would call its GPU kernels."""
    source = sys.modules[type(model).__module__]
    names = ["causal_conv1d_fn", "causal_conv1d_update"]
    names += ["torch_chunk_gated_delta_rule", "torch_recurrent_gated_delta_rule"]
    plain: dict[str, Any] = {name: _undecorated(getattr(source, name)) for name in names}
    return mock.patch.multiple(source, **{**plain, **substitutes})


def _undecorated(function: Any) -> Callable[..., Any]:
    if isinstance(function, nn.Module):  # The package `kernels` makes a module of it.
        function = inspect.getclosurevars(function.forward).nonlocals.get("func", function)
    return inspect.unwrap(function)


def trace(config: Config, layers: Sequence[Layer] = ()) -> gs.Graph:
    """Its weights are named as in transformers' `state_dict`, and have no data.

    `layers` take the place of the config's, and share its trace.
    """
    kinds, layers = tuple(sorted({*config.layers, *layers})), layers or config.layers
    graph = import_graph(onnx.load_from_string(_trace(replace(config, layers=kinds))))
    repeat_blocks(graph, [kinds.index(layer) for layer in layers], layer_boundary, LAYERS)
    return graph


class _Prompt(nn.Module):
    def __init__(self, upstream: Any) -> None:
        super().__init__()
        self.model, self.lm_head = upstream.model, upstream.lm_head

    def forward(self, input_ids: Tensor) -> Tensor:
        unpadded = {"full_attention": None, "linear_attention": None}
        output = self.model(input_ids=input_ids, attention_mask=unpadded, use_cache=False)
        return self.lm_head(output.last_hidden_state)


class _RotaryTables(nn.Module):
    """The prompt's positions are fixed, so RoPE's tables are computed before the trace."""

    def __init__(self, shape: torch.Size) -> None:
        super().__init__()
        self.cos, self.sin = (nn.Buffer(torch.empty(shape, device="meta")) for _ in range(2))

    def forward(self, x: Tensor, position_ids: Tensor) -> tuple[Tensor, Tensor]:
        return self.cos.to(x.dtype), self.sin.to(x.dtype)


@functools.cache
def _trace(config: Config) -> bytes:
    model = build_on_meta(config)
    for parameter in model.parameters():
        parameter.data = parameter.data.bfloat16()
    model.model.embed_tokens.register_forward_hook(_name_output(layer_boundary(0)))
    for index, layer in enumerate(model.model.layers):
        layer.register_forward_hook(_name_output(layer_boundary(index + 1)))
        if config.layers[index].has_experts:
            layer.mlp.experts.forward = functools.partial(_experts, layer.mlp.experts)
    inputs = {"input_ids": torch.empty(BATCH, TOKENS, dtype=torch.int32, device="meta")}
    positions = torch.arange(TOKENS).expand((1, -1) if config.family == NEXT else (3, 1, -1))
    cos, sin = rotary_module(model)(torch.empty(0), positions)
    model.model.rotary_emb = _RotaryTables(cos.shape)
    buffers = {"model.rotary_emb.cos": cos, "model.rotary_emb.sin": sin}
    with plain_functions(model, torch_chunk_gated_delta_rule=_delta_rule):
        traced = trace_without_weights(_Prompt(model), inputs, {}, ["logits"], buffers)
    return traced.SerializeToString()


def _name_output(name: str) -> Callable[..., Tensor]:
    return lambda module, args, output: named(output, name)


def _node(op: str, inputs: Sequence[Tensor], like: Tensor, **attributes: Any) -> Tensor:
    output = torch.onnx.ops.symbolic(
        f"{_DOMAIN}::{op}", inputs, attributes, dtype=like.dtype, shape=like.shape, version=1
    )
    return output.to(like.device)


def _delta_rule(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    g: Tensor,
    beta: Tensor,
    use_qk_l2norm_in_kernel: bool = False,
    **unused: Any,
) -> tuple[Tensor, None]:
    operands = [query, key, value, g, beta]
    return _node(DELTA_RULE, operands, value, l2_norm=int(use_qk_l2norm_in_kernel)), None


def _experts(module: Any, x: Tensor, chosen: Tensor, shares: Tensor) -> Tensor:
    return _node(EXPERTS, [x, chosen, shares, module.gate_up_proj, module.down_proj], x)
