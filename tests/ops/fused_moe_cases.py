"""Seeded inputs for `FusedMoe`."""

import math
from functools import partial

import torch

from tests.ops.cases import layer, normal, ordered
from thor_trt.contracts import FusedMoe

EXPERTS_AT_ONCE = 32  # Limits the memory that quantising takes.


def experts_of(randn, weight_format, count, width, hidden, prefix=""):
    """`count` stacked experts, in which neighbouring matrices have different global scales."""
    batches = [
        layer(randn, weight_format, n * 2 * hidden, width, 2 * n, f"{prefix}gate_up_")
        | layer(randn, weight_format, n * width, hidden, n, f"{prefix}down_")
        for n in map(len, torch.arange(count).split(EXPERTS_AT_ONCE))
    ]
    return {name: torch.cat([batch[name] for batch in batches]) for name in batches[0]}


def moe_case(
    shape=(1, 9),
    width=256,
    hidden=128,
    experts=16,
    *,
    shared_hidden=None,
    top_k=4,
    seed=0,
    device="cpu",
    **attributes,
):
    op, randn = FusedMoe(top_k, **attributes), normal(seed, device)
    tensors = {
        "x": randn(*shape, width) / 4,
        "norm_weight": 1 + randn(width) / 4,
        "router": randn(experts, width) / math.sqrt(width),
        "shared_router": randn(1, width) / math.sqrt(width),
        **experts_of(randn, op.expert_format, experts, width, hidden),
        **experts_of(randn, op.shared_format, 1, width, shared_hidden or hidden, "shared_"),
    }
    return ordered(op, tensors)


EXAMPLES = {
    "moe-nvfp4": partial(moe_case, (1, 3), 128, 64, 6, shared_format="fp8"),
    "moe-bf16": partial(
        moe_case, (2, 9), 128, 64, 6, expert_format="bf16", shared_hidden=128, renormalise=0
    ),
}
