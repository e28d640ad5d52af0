"""The definition of `GatedDeltaNet`: a token at a time, in FP32."""

from __future__ import annotations

from collections.abc import Mapping

import torch
from torch import Tensor
from torch.nn import functional

from thor_trt.contracts.gated_delta_net import CONV_TAPS, DELTA_HEAD_WIDTH, GatedDeltaNet
from thor_trt.definitions.sequences import rows_with_state

L2_EPSILON = 1e-6


def rule_operands(
    op: GatedDeltaNet, tensors: Mapping[str, Tensor], window: Tensor, gates: Tensor
) -> tuple[Tensor, ...]:
    """q, k, v [T, value_heads, 128], and g, beta [T, value_heads], of one sequence.

    `window` is the convolution's input: three earlier tokens, then the T.
    """
    taps = window.float().unfold(0, CONV_TAPS, 1) * tensors["conv_weight"].float()
    heads = functional.silu(taps.sum(-1)).unflatten(1, (-1, DELTA_HEAD_WIDTH))
    qk, v = heads[:, : 2 * op.key_heads], heads[:, 2 * op.key_heads :]
    qk = qk * (qk.square().sum(-1, keepdim=True) + L2_EPSILON).rsqrt()
    q, k = qk.repeat_interleave(op.value_heads // op.key_heads, 1).chunk(2, 1)
    b, a = gates.narrow(1, op.gates_offset, 2 * op.value_heads).float().chunk(2, 1)
    g = -tensors["a_log"].exp() * functional.softplus(a + tensors["dt_bias"])
    return q * DELTA_HEAD_WIDTH**-0.5, k, v, g, b.sigmoid()


def delta_rule(state: Tensor, q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor) -> Tensor:
    """The outputs [T, heads, 128]. `state` [heads, 128, 128] is advanced in place."""
    outputs = []
    rows = (x.unsqueeze(2) for x in (q, k, v, g.exp().unsqueeze(2), beta.unsqueeze(2)))
    for query, key, value, decay, strength in zip(*rows, strict=True):
        state *= decay
        state.addcmul_(key.mT, strength * (value - key @ state))
        outputs.append(query @ state)
    return torch.stack(outputs).squeeze(2)


def gated_norm(op: GatedDeltaNet, o: Tensor, z: Tensor, gain: Tensor) -> Tensor:
    normed = functional.rms_norm(o.float(), gain.shape, gain, op.epsilon)
    return normed.flatten(-2) * functional.silu(z.float())


def gated_delta_net(
    op: GatedDeltaNet, tensors: Mapping[str, Tensor], arithmetic: str | None
) -> list[Tensor]:
    x, conv_state, state = tensors["x"], tensors["conv_state"].clone(), tensors["state"].clone()
    y = x.new_zeros(*x.shape[:2], op.value_heads * DELTA_HEAD_WIDTH)
    for i, slot, length, position in rows_with_state(tensors, len(state)):
        if position == 0:
            conv_state[slot] = state[slot] = 0
        if length == 0:
            continue
        window = torch.cat((conv_state[slot], x[i, :length, : op.conv_width]))
        conv_state[slot] = window[length:]
        o = delta_rule(
            state[slot], *rule_operands(op, tensors, window, tensors["gates"][i, :length])
        )
        z = x[i, :length].narrow(1, op.conv_width, y.shape[2])
        y[i, :length] = gated_norm(op, o, z, tensors["norm_gain"])
    return [y, conv_state, state]
