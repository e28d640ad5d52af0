"""Rules that make a `SparseAttention` of QK norm, RoPE and attention, and join the projections."""

from __future__ import annotations

import math
from typing import Any

import onnx_graphsurgeon as gs
import torch

from export.surgery.editing import read_plugin
from export.surgery.patterns import Found, Mismatch, Pattern, Rule, node, require, reshaped, weight
from export.surgery.tensors import evaluate, origin, producer
from export.wan.rewrites.context import WanContext
from export.wan.rewrites.fused_linear import new_linear, require_one_reader
from thor_trt.contracts import HEAD_WIDTH, QUERY_BLOCK, SparseAttention
from thor_trt.definitions.qk_norm_rope import rope_angles

_PROBE_GRID = (3, 4, 5)
_PROBE_TOLERANCE = 2**-6  # A few roundings to BF16, of values up to the square root of 2.


def _projection(name: str) -> Pattern:
    return node("FusedLinear", name=name, norm="none", epilogue="none")


def _normalised(name: str) -> Pattern:
    gain = weight(f"{name}_gain")
    return node("RMSNormalization", _projection(name), gain, name=f"{name}_norm", axis=-1)


def _rotated(name: str) -> Pattern:
    """Any nodes behind one RMS norm. `_check_rope` finds out what they compute."""

    def match(tensor: gs.Tensor, found: Found) -> None:
        norms, seen, pending = [], set(), [tensor]
        while pending:
            current = pending.pop()
            if current.inputs and current.name not in seen:
                seen.add(current.name)
                source = producer(current)
                if source.op == "RMSNormalization":
                    norms.append(current)
                elif not source.domain:
                    pending += source.inputs
        require(len(norms) == 1, f"the {name} comes from {len(norms)} RMS norms, not 1")
        found[f"{name}_rotated"] = tensor
        _normalised(name)(norms[0], found)

    return match


def _attention(query: Pattern, key: Pattern) -> Pattern:
    def swap_tokens_and_heads(x: Pattern, name: str = "") -> Pattern:
        return node("Transpose", x, name=name, perm=[0, 2, 1, 3])

    operands = {"query": query, "key": key, "value": reshaped(_projection("value"))}
    heads = [swap_tokens_and_heads(x, f"{name}_heads") for name, x in operands.items()]
    return swap_tokens_and_heads(node("Attention", *heads, is_causal=0, softcap=0.0, scale=None))


def _check_attention(found: Found, context: WanContext, joined: tuple[str, ...]) -> None:
    heads = found["root"].shape[2]
    for name in ("query", "key", "value"):
        batch, count, _, width = found[f"{name}_heads"].shape
        require(width == HEAD_WIDTH, f"its heads are {width} wide, not {HEAD_WIDTH}")
        require(
            (batch, count, found[name].shape[-1]) == (1, heads, heads * width),
            f"the {name} is not one sequence of {heads} heads",
        )
    require(
        norm_epsilon(found, "query") == norm_epsilon(found, "key"), "the norms' epsilons differ"
    )
    for name in joined:
        require_one_reader(found[name])
    ops, ports = zip(*(read_plugin(found[name]) for name in joined), strict=True)
    names = " and ".join(joined)
    require(len({origin(p["x"]).name for p in ports}) == 1, f"{names} have different inputs")
    require(len(set(ops)) == 1, f"{names} have different weight formats")


def _check_rope(found: Found, context: WanContext, name: str) -> None:
    """diffusers' RoPE is about 60 nodes of slicing and scattering, so it is known by its result."""
    norm = found[f"{name}_norm"]
    x = torch.rand(1, math.prod(_PROBE_GRID), norm.shape[-1], generator=torch.Generator())
    x = (2 * x - 1).bfloat16()
    sizes = [cells * step for cells, step in zip(_PROBE_GRID, context.patch, strict=True)]
    given = {norm.name: x, context.latents.name: torch.zeros(1, context.latents.shape[1], *sizes)}
    try:
        actual = evaluate(found[f"{name}_rotated"], given).float()
    except LookupError as error:
        raise Mismatch(f"the {name} is not just rotated: {error}") from None

    angles = rope_angles(_PROBE_GRID, SparseAttention.rope_theta, x.device).float()
    pairs = torch.view_as_complex(x.float().view(1, len(angles), -1, HEAD_WIDTH // 2, 2))
    expected = torch.view_as_real(pairs * (1j * angles).exp().unsqueeze(1)).flatten(-2)
    require(
        (actual - expected).abs().max() <= _PROBE_TOLERANCE,
        f"the {name} does not get the plugin's 3D RoPE",
    )


def norm_epsilon(found: Found, name: str) -> float:
    return float(producer(found[f"{name}_norm"]).attrs["epsilon"])


def attention_name(found: Found) -> str:
    return str(producer(found["query"]).name.rpartition(".")[0])


def join_projections(
    found: Found, context: WanContext, names: tuple[str, ...], gate: str | None = None
) -> gs.Variable:
    """The layers to_k and to_v become one node, to_kv. The layer `gate` goes last."""
    layers = [producer(found[name]).name for name in names]
    name = layers[0] + "".join(layer.rpartition("_")[2] for layer in layers[1:])
    if gate:
        name, layers = f"{name}g", [*layers, gate]
    first = found[names[0]]
    return new_linear(context, name, layers, read_plugin(first)[1]["x"], first.shape[-1])


def _replace(found: Found, context: WanContext, ports: Found, **attributes: Any) -> None:
    root, query = found["root"], found["query"]
    op = SparseAttention(
        heads=root.shape[2],
        precision=context.attention,
        epsilon=norm_epsilon(found, "query"),
        **attributes,
    )
    gains = {port: found[port] for port in ("query_gain", "key_gain")}
    context.substitute(root, context.plugin(attention_name(found), op, ports | gains, query.shape))


def _check_self(found: Found, context: WanContext) -> None:
    _check_attention(found, context, ("query", "key", "value"))
    require(found["query"].shape[1:-1] == context.grid_axes, "its tokens are not the video's")
    _check_rope(found, context, "query")
    _check_rope(found, context, "key")


def _replace_self(found: Found, context: WanContext) -> None:
    x = join_projections(found, context, ("query", "key", "value"))
    ports, width = {"x": x, "kept_blocks": context.kept_blocks}, found["query"].shape[-1]
    _replace(
        found,
        context,
        ports,
        mode="self",
        key_offset=width,
        value_offset=2 * width,
        query_block=QUERY_BLOCK,
    )


SELF_ATTENTION = Rule(
    "self_attention",
    "Transpose",
    _attention(_rotated("query"), _rotated("key")),
    _check_self,
    _replace_self,
)


def _check_cross(found: Found, context: WanContext) -> None:
    _check_attention(found, context, ("key", "value"))
    require(len(found["key"].shape) == 3, "its keys are not text")


def _replace_cross(found: Found, context: WanContext) -> None:
    ports = {"x": found["query"], "context": join_projections(found, context, ("key", "value"))}
    _replace(found, context, ports, mode="cross", value_offset=found["key"].shape[-1])


CROSS_ATTENTION = Rule(
    "cross_attention",
    "Transpose",
    _attention(reshaped(_normalised("query")), reshaped(_normalised("key"))),
    _check_cross,
    _replace_cross,
)
