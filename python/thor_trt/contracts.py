"""What each plugin takes and gives.

A class is an ONNX op type and its fields are the node's attributes. The attributes decide which
inputs exist, so a node never has an empty input. `plugins/ops/*/contract.cpp` states the same
contracts for C++. This module does not import torch.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, get_args, get_type_hints

from thor_trt.errors import Error

DOMAIN = "thor_trt"  # Also the plugin namespace.
PLUGIN_VERSION = "1"

HEAD_WIDTH = 128
QUERY_BLOCK = 256
KEY_BLOCK = 128

DType = Literal["bfloat16", "float32", "int8", "int32"]
Ports = dict[str, DType]  # In the node's order.
Shape = tuple[int, ...]
WeightFormat = Literal["bf16", "fp8", "nvfp4"]

# `modulation_table` [1, R, C] comes from the checkpoint and `modulation` [B, G, R or 1, C] from
# the timestep. Their sum gives the shift, scale and gate rows. G is 1, or the size of the
# activation's second axis (one timestep per frame).
_MODULATION: Ports = {"modulation_table": "float32", "modulation": "float32"}


def weight_ports(weight_format: WeightFormat, prefix: str = "") -> Ports:
    """The tensors of one [N, K] matrix.

    bf16: `weight` [N, K]. fp8: `weight` [N, K] of E4M3. nvfp4: `weight` [N, K/2] of E2M1 pairs,
    the even element in the low nibble, and swizzled E4M3 `block_scales`
    [N rounded up to 128, K/16]. `global_scales` [P] multiply P equal runs of output columns.
    """
    if weight_format == "bf16":
        return {f"{prefix}weight": "bfloat16"}
    ports: Ports = {f"{prefix}weight": "int8"}
    if weight_format == "nvfp4":
        ports[f"{prefix}block_scales"] = "int8"
    ports[f"{prefix}global_scales"] = "float32"
    return ports


@dataclass(frozen=True)
class FusedLinear:
    """y = epilogue(quantise(norm(x)) @ weight.T + bias), for x [..., K] and y [..., N]."""

    weight_format: WeightFormat = "bf16"
    has_bias: int = 1
    norm: Literal["none", "plain", "affine", "modulated"] = "none"  # Layer norm over K.
    epsilon: float = 1e-6
    epilogue: Literal["none", "gelu", "residual", "gated_residual"] = "none"  # GELU is tanh's.
    shift_row: int = 0
    scale_row: int = 1
    gate_row: int = 2
    shards: int = 0  # Of the output columns; 0 sizes them to the GPU's L2.

    def inputs(self) -> Ports:
        ports: Ports = {"x": "bfloat16", **weight_ports(self.weight_format)}
        if self.has_bias:
            ports["bias"] = "bfloat16"
        if self.norm == "affine":
            ports |= {"norm_weight": "float32", "norm_bias": "float32"}
        if self.norm == "modulated" or self.epilogue == "gated_residual":
            ports |= _MODULATION
        if self.epilogue in ("residual", "gated_residual"):
            ports["residual"] = "bfloat16"
        return ports

    def outputs(self) -> Ports:
        return {"y": "bfloat16"}

    def output_shapes(self, shapes: Mapping[str, Shape]) -> list[Shape]:
        return [(*shapes["x"][:-1], shapes["weight"][0])]


@dataclass(frozen=True)
class Nvfp4SplitNFfn:
    """y = x + gate * down(gelu(up(modulate(norm(x))))), with both matrices in NVFP4.

    `hidden_bound` [2] holds the largest L2 norm of a row of the up matrix and the largest
    magnitude in its bias. They bound a token's hidden values before the first GEMM starts.
    """

    epsilon: float = 1e-6
    shift_row: int = 3
    scale_row: int = 4
    gate_row: int = 5
    shards: int = 0

    def inputs(self) -> Ports:
        return {
            "x": "bfloat16",
            **weight_ports("nvfp4", "up_"),
            "up_bias": "bfloat16",
            "hidden_bound": "float32",
            **weight_ports("nvfp4", "down_"),
            "down_bias": "bfloat16",
            **_MODULATION,
        }

    def outputs(self) -> Ports:
        return {"y": "bfloat16"}

    def output_shapes(self, shapes: Mapping[str, Shape]) -> list[Shape]:
        return [shapes["x"]]


@dataclass(frozen=True)
class SparseAttention:
    """RMS norm of Q and K across heads, then attention with heads of 128.

    mode "self": Q, K and V are columns of `x` [B, F, H, W, C]. Q and K get 3D RoPE, and each
    block of 256 queries attends to its best `kept_blocks` [1] blocks of 128 keys (0 or less: all).
    mode "cross": Q is in `x` [B, ..., C], K and V are in `context` [B, T, C']; dense, no RoPE.
    `output_blocks` adds self's choice as an output: ascending key blocks, padded with -1.
    """

    heads: int = 1
    mode: Literal["self", "cross"] = "self"
    precision: Literal["fp8", "bf16"] = "fp8"
    query_offset: int = 0  # The first column of each.
    key_offset: int = 0
    value_offset: int = 0
    epsilon: float = 1e-6
    rope_theta: float = 10000.0
    output_blocks: int = 0

    def inputs(self) -> Ports:
        gains: Ports = {"query_gain": "bfloat16", "key_gain": "bfloat16"}
        if self.mode == "cross":
            return {"x": "bfloat16", "context": "bfloat16", **gains}
        return {"x": "bfloat16", **gains, "kept_blocks": "int32"}

    def outputs(self) -> Ports:
        return {"y": "bfloat16", "blocks": "int32"} if self.output_blocks else {"y": "bfloat16"}

    def output_shapes(self, shapes: Mapping[str, Shape]) -> list[Shape]:
        batch, *grid, _ = shapes["x"]
        result = [(batch, *grid, self.heads * HEAD_WIDTH)]
        if self.output_blocks:
            tokens = math.prod(grid)
            result.append((batch, self.heads, -(-tokens // QUERY_BLOCK), -(-tokens // KEY_BLOCK)))
        return result


Op = FusedLinear | Nvfp4SplitNFfn | SparseAttention
OPS: dict[str, type[Op]] = {op.__name__: op for op in get_args(Op)}


def make_op(name: str, attributes: Mapping[str, Any]) -> Op:
    """The op that a plugin node describes. `attributes` may include the node's `plugin_*` keys."""
    if name not in OPS:
        raise Error(f"unknown plugin {name!r}; this release has {', '.join(OPS)}. Upgrade thor-trt.")
    hints = get_type_hints(OPS[name])
    values = {key: value for key, value in attributes.items() if not key.startswith("plugin_")}
    for key, value in values.items():
        if key not in hints:
            raise Error(f"{name} has no attribute {key!r}; it has {', '.join(hints)}.")
        choices = get_args(hints[key])
        if choices and value not in choices:
            raise Error(f"{name}: {key} is {value!r}; use one of {', '.join(choices)}.")
    return OPS[name](**values)


def kept_blocks(tokens: int, sparsity: float) -> int:
    """The `kept_blocks` input for a sparsity, rounded as the sparse checkpoints were trained."""
    if not 0 <= sparsity < 1:
        raise Error(f"sparsity is {sparsity}; use a value from 0 (dense) up to, but not, 1.")
    if sparsity == 0:
        return 0
    return max(1, int((1 - sparsity) * -(-tokens // KEY_BLOCK)))
