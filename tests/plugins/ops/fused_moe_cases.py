"""Seeded inputs for `FusedMoe`."""

import math
from functools import partial

import torch

from tests.plugins.ops import harness
from tests.plugins.ops.cases import layer, named, normal, ordered
from thor_trt import definitions
from thor_trt.contracts import FusedMoe
from thor_trt.definitions.fused_moe import routed_rounding
from thor_trt.definitions.matmul import rms_norm

NEAR_TIE = 1e-3  # Logits this close may swap when one normalised value rounds the other way.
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
    shape=(1, 33),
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


def router_logits(op, inputs):
    tensors = named(op, inputs)
    h = rms_norm(tensors["x"].flatten(0, -2), tensors["norm_weight"], op.epsilon)
    return h.bfloat16().float() @ tensors["router"].float().T


def assert_moe_matches(op, inputs, y, arithmetic="bf16"):
    """Leaves out the few tokens whose last expert only just made it."""
    logits = torch.nn.functional.pad(router_logits(op, inputs), (0, 1), value=-math.inf)
    last, next_best = logits.topk(op.top_k + 1).values[:, -2:].T
    clear = last - next_best > NEAR_TIE
    assert clear.float().mean() >= 0.75 and y.isfinite().all()
    (expected,) = definitions.run(op, inputs, arithmetic)
    actual, expected, x = (z.flatten(0, -2)[clear] for z in (y, expected, inputs[0]))
    harness.assert_close(actual, expected, routed_rounding(op, named(op, inputs), arithmetic), x)


EXAMPLES = {
    "moe-nvfp4": partial(moe_case, (1, 3), 128, 64, 6, shared_format="fp8"),
    "moe-bf16": partial(
        moe_case, (2, 17), 128, 64, 6, expert_format="bf16", shared_hidden=128, renormalise=0
    ),
}
