"""Seeded inputs for `GatedDeltaNet`, with heads that range from forgetful to slow."""

from dataclasses import replace
from functools import partial

import torch

from tests.plugins.ops.cases import named, normal, ordered
from thor_trt.contracts import GatedDeltaNet
from thor_trt.contracts.gated_delta_net import CONV_TAPS, DELTA_HEAD_WIDTH, MAX_DRAFTS


def delta_case(
    lengths=(9,), positions=None, tokens=None, heads=(2, 4), seed=0, device="cpu", **attributes
):
    op, randn = GatedDeltaNet(*heads, **attributes), normal(seed, device)
    batch, tokens, width = len(lengths), tokens or max(lengths), DELTA_HEAD_WIDTH
    tensors = {
        "x": randn(batch, tokens, op.conv_width + op.value_heads * width),
        "gates": randn(batch, tokens, op.gates_offset + 2 * op.value_heads),
        "conv_weight": randn(op.conv_width, CONV_TAPS) / 2,
        "a_log": torch.linspace(-6, 1, op.value_heads, device=device),
        "dt_bias": randn(op.value_heads),
        "norm_gain": 1 + randn(width) / 4,
        "conv_state": randn(batch, CONV_TAPS - 1, op.conv_width),
        "state": randn(batch, op.value_heads, width, width) / 8,
        "lengths": torch.tensor(lengths, device=device),
        "positions": torch.tensor(positions or [7] * batch, device=device),
    }
    return ordered(op, tensors)


def pooled_case(**options):
    op, inputs = delta_case((1, 1), (0, 5), **options)
    return replace(op, has_slots=1), [*inputs, inputs[-1].new_tensor([1, 0])]


def drafts_case(lengths=(4, 2), accepted=(2, 0), tokens=None, drafts=MAX_DRAFTS, **options):
    """Row b has the slot B - b, whose last step left all its drafts. Slot 0 is idle."""
    batch = len(lengths)
    op, inputs = delta_case(lengths, [8 + count for count in accepted], tokens, **options)
    tensors, op = named(op, inputs), replace(op, has_slots=1, max_drafts=drafts)
    randn = normal(1 + options.get("seed", 0), inputs[0].device)
    tensors |= {name: randn(1 + batch, *x) / 8 for name, x in op.state_shapes().items()}
    header = tensors["records"][:, :, 0]
    header[:] = header.sigmoid()
    header[..., 0], header[..., 1] = 8, drafts
    return ordered(op, tensors | {"slots": torch.arange(batch, 0, -1, device=inputs[0].device)})


EXAMPLES = {
    "delta-prefill": partial(delta_case, (70, 2), (0, 5), gates_offset=3),
    "delta-decode": partial(delta_case, (1, 1), (0, 5)),
    "delta-slots": pooled_case,
    "delta-drafts": drafts_case,
}


# Each of these sets the operands of the rule itself, in a case from `plain_case`.
NO_DECAY = -200  # As an `a`: its softplus is zero in FP32.


def plain_case(tokens, heads=(2, 4), device="cpu"):
    """A case where q, k and v are SiLU of `x`, and g is minus the softplus of `a`."""
    op, inputs = delta_case((tokens,), heads=heads, device=device)
    tensors = named(op, inputs)
    tensors["conv_weight"][:] = torch.tensor([0, 0, 0, 1])
    tensors["a_log"][:] = tensors["dt_bias"][:] = 0
    return op, inputs


def parts(case):
    """Views of k's source [T, key_heads, 128], and of b and a [T, value_heads]."""
    op, (x, gates, *_) = case
    keys = x[0].unflatten(1, (-1, DELTA_HEAD_WIDTH))[:, op.key_heads : 2 * op.key_heads]
    return keys, *gates[0].chunk(2, 1)


def set_rule(case, g=None, beta=None):
    _, b, a = parts(case)
    if g is not None:
        a[:] = (-torch.as_tensor(g, dtype=torch.float64)).expm1().log().clamp(min=NO_DECAY)
    if beta is not None:
        b[:] = torch.tensor(beta).logit()


def equal_keys(case):
    keys, _, _ = parts(case)
    keys[:] = keys[0].clone()
    set_rule(case, g=0, beta=0.9)


def gates_from_slow_to_instant(case):
    set_rule(case, g=[-1e-4, -1e-2, -1.5, -100])


def every_size_of_gate_in_one_head(case):
    tokens = case[1][0].shape[1]
    order = torch.randperm(tokens, generator=torch.Generator().manual_seed(0))
    set_rule(case, g=-torch.logspace(-4, 2, tokens)[order].unsqueeze(1))


def one_wipe_among_zeros(case):
    set_rule(case, g=0)
    parts(case)[2][20] = 100


def tiny_and_zero_keys(case):
    keys, _, _ = parts(case)
    keys[5] *= 2e-3 / keys[5].norm(dim=-1, keepdim=True)  # SiLU halves small values.
    keys[9] = 0
    set_rule(case, g=-1e-2)


HARD_RULES = (
    equal_keys,
    gates_from_slow_to_instant,
    every_size_of_gate_in_one_head,
    one_wipe_among_zeros,
    tiny_and_zero_keys,
)
