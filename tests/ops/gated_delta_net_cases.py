"""Seeded inputs for `GatedDeltaNet`, with heads that range from forgetful to slow."""

from functools import partial

import torch

from tests.ops.cases import normal, ordered
from thor_trt.contracts import GatedDeltaNet
from thor_trt.contracts.gated_delta_net import CONV_TAPS, DELTA_HEAD_WIDTH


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


EXAMPLES = {
    "delta-prefill": partial(delta_case, (70, 2), (0, 5), gates_offset=3),
    "delta-decode": partial(delta_case, (1, 1), (0, 5)),
}
