"""Find what the rules should have fused and did not."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence

import onnx_graphsurgeon as gs

from export.surgery.patterns import NearMiss, Outcome
from export.surgery.tensors import downstream, upstream
from thor_trt.contracts import DOMAIN
from thor_trt.errors import Error

_LAYOUT_OPS = ("Reshape", "Transpose")
_SHOWN = 3


def require_count(rule: str, outcome: Outcome, expected: int, fix: str) -> None:
    if outcome.count != expected:
        raise Error(
            f"the rule {rule} replaced {outcome.count} regions, not {expected}. "
            + _closest(outcome.near_misses)
            + fix
        )


def require_fused(
    graph: gs.Graph, activations: Sequence[gs.Tensor], outcomes: Iterable[Outcome]
) -> None:
    """Only plugins may compute with `activations`. Layout may change before and after them all."""
    plugins = [node for node in graph.nodes if node.domain == DOMAIN]
    between = downstream(output for node in plugins for output in node.outputs)
    between &= upstream(source for node in plugins for source in node.inputs)
    reached = downstream(activations)
    left = [
        node
        for node in graph.nodes
        if node.domain != DOMAIN
        and node.outputs[0].name in (between if node.op in _LAYOUT_OPS else reached)
    ]
    if not left:
        return

    names = {node.name for node in graph.nodes}
    misses = [miss for outcome in outcomes for miss in outcome.near_misses if miss.node in names]
    work = [node for node in left if node.op not in (*_LAYOUT_OPS, "Cast", "Identity")] or left
    kinds = ", ".join(f"{count} {op}" for op, count in Counter(n.op for n in work).items())
    raise Error(
        f"the region at {work[0].name} was left unfused ({kinds}). "
        + _closest(misses)
        + "The plugins do not cover this model; --no-plugins exports it with standard ops."
    )


def _closest(misses: Iterable[NearMiss]) -> str:
    closest = sorted(misses, key=lambda miss: -miss.depth)[:_SHOWN]
    lines = "".join(f"  {miss.rule} at {miss.node}: {miss.reason}\n" for miss in closest)
    return lines and f"The closest misses:\n{lines}"
