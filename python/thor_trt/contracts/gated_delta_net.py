"""Qwen3-Next's linear attention."""

from __future__ import annotations

from dataclasses import dataclass

from thor_trt.contracts.base import (
    SEQUENCE_HEADS,
    SEQUENCE_LIMITS,
    Contract,
    Limits,
    Ports,
    Shape,
    Shapes,
    count_rows,
    slot_ports,
)

DELTA_HEAD_WIDTH = 128
CONV_TAPS = 4
MAX_DRAFTS = 7


@dataclass(frozen=True)
class GatedDeltaNet(Contract):
    """Qwen3-Next's linear attention, between its input and output projections.

    A causal convolution with SiLU, the L2 norm of q and k, the gated delta rule and the gated RMS
    norm. For each token and value head, with S the head's state:

        beta = sigmoid(b)        g = -exp(a_log) * softplus(a + dt_bias)
        S = exp(g) * S           S = S + k * beta * (v - S^T k)^T
        y = rms_norm(S^T q / sqrt(128)) * norm_gain * silu(z)

    Attributes:
        key_heads: Must divide `value_heads`. Neighbouring value heads share a key head.
        gates_offset: The column of `gates` where b starts.
        epsilon: Of the gated norm. The L2 norm's is always 1e-6.
        has_slots: 1 makes the states a pool of N slots, from which `slots` picks. Otherwise N is B,
            and row b has slot b.
        max_drafts: 0 to 7. It needs `has_slots`. If T is at most 1 + max_drafts, all of a
            row's tokens but the first are drafts: they get the bits that they would get one at a
            time, but change `records` and not `state`. The slot's next call first applies those
            that lie before its position, and forgets the rest. Positions must be below 2^24.

    Inputs:
        x [B, T, C]: All q, all k, all v, all z. C is a multiple of 8; further columns are ignored.
        gates [B, T, G]: All b, then all a. It may be `x` itself.
        conv_weight [W, 4]: W is (2 * key_heads + value_heads) * 128. The last tap is the current
            token's.
        a_log, dt_bias [value_heads]
        norm_gain [128]: A plain gain, not zero-centred.
        conv_state [N, 3 + max_drafts, W]: The convolution's last inputs, oldest first, and then
            the drafts'.
        state [N, value_heads, 128, 128]: Key features, then value features.
        lengths [B]: The true tokens of this call, clamped to 0..T. Padding is on the right and may
            hold anything.
        positions [B]: The tokens already seen. At 0 or less all states count as zero, whatever
            they hold.
        slots [B]: The slot that each row reads and updates. No other slot changes. A row whose
            length is 0, or whose slot is outside the pool, is padding and changes nothing. The
            other rows' slots must differ.
        records [N, value_heads, 1 + 2 * max_drafts, 128]: A head's first row has the first draft's
            position, the number of drafts, and each one's exp(g). Each draft then has two rows,
            whose outer product it adds to S. The first is k before its norm. Zeros mean no drafts.

    Outputs:
        y [B, T, value_heads * 128]: Zero for padding.
        next_conv_state [N, 3 + max_drafts, W]
        next_state [N, value_heads, 128, 128]
        next_records [N, value_heads, 1 + 2 * max_drafts, 128]
    """

    key_heads: int = 1
    value_heads: int = 1
    gates_offset: int = 0
    epsilon: float = 1e-6
    has_slots: int = 0
    max_drafts: int = 0

    @property
    def conv_width(self) -> int:
        return (2 * self.key_heads + self.value_heads) * DELTA_HEAD_WIDTH

    def state_shapes(self) -> dict[str, Shape]:
        """Of one slot, by input."""
        width = DELTA_HEAD_WIDTH
        shapes: dict[str, Shape] = {
            "conv_state": (CONV_TAPS - 1 + self.max_drafts, self.conv_width),
            "state": (self.value_heads, width, width),
        }
        if self.max_drafts:
            shapes["records"] = (self.value_heads, 1 + 2 * self.max_drafts, width)
        return shapes

    def inputs(self) -> Ports:
        return {
            "x": "bfloat16",
            "gates": "bfloat16",
            "conv_weight": "bfloat16",
            "a_log": "float32",
            "dt_bias": "float32",
            "norm_gain": "float32",
            "conv_state": "bfloat16",
            "state": "float32",
            "lengths": "int32",
            "positions": "int32",
            **slot_ports(self.has_slots),
            **self._records("records"),
        }

    def outputs(self) -> Ports:
        states: Ports = {"next_conv_state": "bfloat16", "next_state": "float32"}
        return {"y": "bfloat16", **states, **self._records("next_records")}

    def output_shapes(self, shapes: Shapes) -> list[Shape]:
        y = (*shapes["x"][:-1], self.value_heads * DELTA_HEAD_WIDTH)
        return [y, *(shapes[name] for name in self.state_shapes())]

    def flops(self, shapes: Shapes, kept_blocks: int = 0) -> int:
        """As the recurrence has them: the state meets k, its update and q."""
        return 3 * 2 * count_rows(shapes["x"]) * self.value_heads * DELTA_HEAD_WIDTH**2

    def limits(self) -> Limits:
        return {"value_heads": SEQUENCE_HEADS, **SEQUENCE_LIMITS}

    def _records(self, port: str) -> Ports:
        return {port: "float32"} if self.max_drafts else {}
