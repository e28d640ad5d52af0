"""Ops around a weight matrix."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Literal

from thor_trt.contracts.base import Contract, Limit, Limits, Ports, Shape, Shapes

WeightFormat = Literal["bf16", "fp8", "nvfp4"]

# With at most this many rows in x, over all its leading axes, `FusedLinear` and `Fp8DualGemm` only
# stream their weights. Activations are then rounded to BF16 and not quantised, in every tactic.
GEMV_ROWS = 32

NVFP4_BLOCK = 16  # Values that share a scale.

ROWS = Limit(2**24)
OUTPUT_FEATURES = Limit(2**20, 8)

LORA_RANK = Limit(384, 8)  # Of one part of a layer. A factor starts at a multiple of the step, too.

MODULATION_PORTS: Ports = {"modulation_table": "float32", "modulation": "float32"}


def weight_ports(weight_format: WeightFormat, prefix: str = "") -> Ports:
    """The tensors of one matrix, as docs/reference/plugins/linear.md lays them out."""
    if weight_format == "bf16":
        return {f"{prefix}weight": "bfloat16"}
    ports: Ports = {f"{prefix}weight": "int8"}
    if weight_format == "nvfp4":
        ports[f"{prefix}block_scales"] = "int8"
    ports[f"{prefix}global_scales"] = "float32"
    return ports


def lora_ports(has_lora: int, *prefixes: str) -> Ports:
    """The entries of each of an op's layers, then the factors that they point into."""
    if not has_lora:
        return {}
    return {**{f"{prefix}lora": "int32" for prefix in prefixes}, "lora_factors": "bfloat16"}


def input_features(weight_format: WeightFormat, has_norm: bool = False) -> Limit:
    """A norm and a quantiser each hold a whole row on chip."""
    most = 8192 if has_norm else OUTPUT_FEATURES.most if weight_format == "bf16" else 24576
    return Limit(most, 64 if weight_format == "nvfp4" else 16)


@dataclass(frozen=True)
class FusedLinear(Contract):
    """y = epilogue(quantise(norm(x)) @ weight.T + bias)

    Each row of activations is scaled to its own maximum, so no calibration is needed. Up to 32 rows
    (`GEMV_ROWS`), norm(x) stays in BF16, and `input_bound` and `shards` have no effect.

    Attributes:
        norm: Over K. `plain`, `affine` and `modulated` are layer norms. `modulated` multiplies by
            1 + scale and adds the shift.
        epsilon: Of the norm.
        epilogue: `gelu` is the tanh form. `gated_residual` is residual + gate * product.
        shift_row, scale_row, gate_row: Of the modulation.
        shards: Of the output columns; 0 sizes them to the GPU's L2. The result is the same.
        has_input_bound: Needs quantised weights.
        has_lora: Adds up @ down to the weight. Even a few rows are then quantised.
        has_side: Also gives norm(x) @ side_weight.T, in BF16 and with no epilogue. For a few rows,
            a small second layer then needs no launch of its own.
        rounds_inputs: 0 keeps norm(x) in BF16 for any number of rows, for weights that were
            quantised without their activations. They are read again for each 32 rows. Such a node
            may have a bias and an RMS norm, and nothing else around its product.

    Inputs:
        x [..., K]
        weight [N, K]
        bias [N]
        norm_weight [K]: A zero-centred weight has its 1 added already.
        norm_bias [K]
        modulation_table [1, R, C]: From the checkpoint. C is K for the norm and N for the gate.
        modulation [B, G, R or 1, C]: From the timestep, and added to the table. G is 1, or the size
            of x's second axis for one timestep per frame.
        residual [..., N]
        input_bound [1]: A calibrated maximum of norm(x), which replaces each row's own. Larger
            values saturate.
        lora [P, 2]: For each of up to 4 equal parts of the output features, a rank and the index in
            `lora_factors` at which its factors start. Both are multiples of 8, and a rank is at
            most 384. An entry that breaks these rules or reaches past the end counts as rank 0.
        lora_factors [L]: From a part's index on, down [rank, K] and then up [N / P, rank].
        side_weight [S, K]

    Outputs:
        y [..., N]
        side_y [..., S]
    """

    weight_format: WeightFormat = "bf16"
    has_bias: int = 1
    norm: Literal["none", "plain", "affine", "modulated", "rms"] = "none"
    epsilon: float = 1e-6
    epilogue: Literal["none", "gelu", "residual", "gated_residual"] = "none"
    shift_row: int = 0
    scale_row: int = 1
    gate_row: int = 2
    shards: int = 0
    has_input_bound: int = 0
    has_lora: int = 0
    has_side: int = 0
    rounds_inputs: int = 1

    def inputs(self) -> Ports:
        ports: Ports = {"x": "bfloat16", **weight_ports(self.weight_format)}
        if self.has_bias:
            ports["bias"] = "bfloat16"
        if self.norm == "affine":
            ports |= {"norm_weight": "float32", "norm_bias": "float32"}
        if self.norm == "rms":
            ports["norm_weight"] = "float32"
        if self.norm == "modulated" or self.epilogue == "gated_residual":
            ports |= MODULATION_PORTS
        if self.epilogue in ("residual", "gated_residual"):
            ports["residual"] = "bfloat16"
        if self.has_input_bound:
            ports["input_bound"] = "float32"
        ports |= lora_ports(self.has_lora, "")
        if self.has_side:
            ports["side_weight"] = "bfloat16"
        return ports

    def outputs(self) -> Ports:
        return dict.fromkeys(("y", "side_y") if self.has_side else ("y",), "bfloat16")

    def output_shapes(self, shapes: Shapes) -> list[Shape]:
        weights = ("weight", "side_weight") if self.has_side else ("weight",)
        return [(*shapes["x"][:-1], shapes[weight][0]) for weight in weights]

    def flops(self, shapes: Shapes, kept_blocks: int = 0) -> int:
        return 2 * math.prod(shapes["x"]) * sum(y[-1] for y in self.output_shapes(shapes))

    def limits(self) -> Limits:
        inputs = input_features(self.weight_format, self.norm != "none")
        return {"rows": ROWS, "K": inputs, "N": OUTPUT_FEATURES}


@dataclass(frozen=True)
class Nvfp4SplitNFfn(Contract):
    """y = x + gate * down(gelu(up(modulate(norm(x)))))

    Both matrices are in NVFP4. The attributes, the modulation, `input_bound` and the LoRA's inputs
    are as in `FusedLinear`.

    Inputs:
        x [B, ..., C]
        up_weight [I, C]
        up_bias [I]
        hidden_bound [2]: The largest L2 norm of a row of the up matrix, and the largest magnitude
            in its bias. A calibrated maximum m of the hidden values is given as (0, m). It
            must allow for a LoRA.
        down_weight [C, I]
        down_bias [C]
        modulation_table [1, R, C]
        modulation [B, G, R or 1, C]
        input_bound [1]
        up_lora, down_lora [P, 2]
        lora_factors [L]

    Outputs:
        y [B, ..., C]
    """

    epsilon: float = 1e-6
    shift_row: int = 3
    scale_row: int = 4
    gate_row: int = 5
    shards: int = 0
    has_input_bound: int = 0
    has_lora: int = 0

    def inputs(self) -> Ports:
        ports: Ports = {
            "x": "bfloat16",
            **weight_ports("nvfp4", "up_"),
            "up_bias": "bfloat16",
            "hidden_bound": "float32",
            **weight_ports("nvfp4", "down_"),
            "down_bias": "bfloat16",
            **MODULATION_PORTS,
        }
        if self.has_input_bound:
            ports["input_bound"] = "float32"
        return ports | lora_ports(self.has_lora, "up_", "down_")

    def flops(self, shapes: Shapes, kept_blocks: int = 0) -> int:
        return 4 * math.prod(shapes["x"]) * shapes["up_weight"][0]

    def limits(self) -> Limits:
        width = input_features("nvfp4", has_norm=True)
        return {"rows": ROWS, "C": width, "I": Limit(OUTPUT_FEATURES.most, width.step)}
