"""The definition of `GatedDeltaNet`: a token at a time, in FP32."""

from __future__ import annotations

from collections.abc import Mapping

import torch
from torch import Tensor
from torch.nn import functional

from thor_trt.contracts.gated_delta_net import CONV_TAPS, DELTA_HEAD_WIDTH, GatedDeltaNet
from thor_trt.definitions.sequences import rows_with_state

L2_EPSILON = 1e-6
_HISTORY = CONV_TAPS - 1
_DECAYS = 2  # Where they start in the first row of `records`.


def _convolved(tensors: Mapping[str, Tensor], window: Tensor) -> Tensor:
    taps = window.float().unfold(0, CONV_TAPS, 1) * tensors["conv_weight"].float()
    return functional.silu(taps.sum(-1)).unflatten(1, (-1, DELTA_HEAD_WIDTH))


def _l2_factor(heads: Tensor) -> Tensor:
    return (heads.square().sum(-1, keepdim=True) + L2_EPSILON).rsqrt()


def rule_operands(
    op: GatedDeltaNet, tensors: Mapping[str, Tensor], window: Tensor, gates: Tensor
) -> tuple[Tensor, ...]:
    """q, k, v [T, value_heads, 128], and g, beta [T, value_heads], of one sequence.

    `window` is the convolution's input: three earlier tokens, then the T.
    """
    heads = _convolved(tensors, window)
    qk, v = heads[:, : 2 * op.key_heads], heads[:, 2 * op.key_heads :]
    qk = qk * _l2_factor(qk)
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


def _step(
    op: GatedDeltaNet, tensors: Mapping[str, Tensor], state: Tensor, window: Tensor, gates: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """`delta_rule` for one token, which also gives its decay and its two rows of `records`."""
    q, k, v, g, beta = (x[0] for x in rule_operands(op, tensors, window, gates))
    keys = _convolved(tensors, window)[0, op.key_heads : 2 * op.key_heads]
    keys = keys.repeat_interleave(op.value_heads // op.key_heads, 0)
    decay = g.exp()
    delta = beta[:, None] * (v - decay[:, None] * (k[:, None] @ state)[:, 0])
    record = torch.stack((keys, delta * _l2_factor(keys)), 1)
    _apply(state, decay, record)
    return (q[:, None] @ state)[:, 0], decay, record


def _apply(state: Tensor, decay: Tensor, record: Tensor) -> None:
    state.mul_(decay[:, None, None]).addcmul_(record[:, 0, :, None], record[:, 1, None])


def _replay(op: GatedDeltaNet, state: Tensor, records: Tensor, position: int) -> int:
    """Applies the drafts before `position`, and gives their number."""
    first, count = records[0, 0, :_DECAYS].nan_to_num().tolist()
    accepted = int(max(0, min(position - first, count, op.max_drafts))) if position else 0
    for draft in range(accepted):
        _apply(state, records[:, 0, _DECAYS + draft], records[:, 1 + 2 * draft : 3 + 2 * draft])
    return accepted


def _verify(
    op: GatedDeltaNet,
    tensors: Mapping[str, Tensor],
    state: Tensor,
    records: Tensor,
    window: Tensor,
    gates: Tensor,
) -> Tensor:
    """Only the first token advances `state`."""
    outputs = [_step(op, tensors, state, window[:CONV_TAPS], gates[:1])[0]]
    tentative = state.clone()
    for draft in range(len(gates) - 1):
        inputs = window.narrow(0, 1 + draft, CONV_TAPS), gates.narrow(0, 1 + draft, 1)
        o, decay, record = _step(op, tensors, tentative, *inputs)
        records[:, 0, _DECAYS + draft], records[:, 1 + 2 * draft : 3 + 2 * draft] = decay, record
        outputs.append(o)
    return torch.stack(outputs)


def gated_delta_net(
    op: GatedDeltaNet, tensors: Mapping[str, Tensor], arithmetic: str | None
) -> list[Tensor]:
    x = tensors["x"]
    conv_state, state, *records = states = [tensors[name].clone() for name in op.state_shapes()]
    y = x.new_zeros(*x.shape[:2], op.value_heads * DELTA_HEAD_WIDTH)
    is_step = bool(records) and x.shape[1] <= 1 + op.max_drafts
    for i, slot, length, position in rows_with_state(tensors, len(state)):
        if position == 0:
            conv_state[slot, :_HISTORY] = state[slot] = 0
        if length == 0:
            continue
        accepted = _replay(op, state[slot], records[0][slot], position) if records else 0
        history = conv_state[slot, accepted : accepted + _HISTORY]
        window = torch.cat((history, x[i, :length, : op.conv_width]))
        gates, drafts = tensors["gates"][i, :length], length - 1 if is_step else 0
        conv_state[slot, : _HISTORY + drafts] = window[length - drafts :]
        if is_step:
            o = _verify(op, tensors, state[slot], records[0][slot], window, gates)
            records[0][slot, :, 0, 0] = position + 1
        else:
            o = delta_rule(state[slot], *rule_operands(op, tensors, window, gates))
        if records:
            records[0][slot, :, 0, 1] = drafts
        z = x[i, :length].narrow(1, op.conv_width, y.shape[2])
        y[i, :length] = gated_norm(op, o, z, tensors["norm_gain"])
    return [y, *states]
