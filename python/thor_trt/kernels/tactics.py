"""Judges tactics in child processes, and stores the verdicts that the library goes by."""

from __future__ import annotations

import logging
from collections.abc import Collection, Iterator, Sequence

from thor_trt.contracts import Op
from thor_trt.errors import Error
from thor_trt.kernels import abi, children
from thor_trt.kernels.children import Check, Result
from thor_trt.kernels.node import CheckedNode

logger = logging.getLogger(__name__)


def judge(pairs: Sequence[tuple[CheckedNode, abi.Tactic]], *, timed: bool) -> Iterator[Result]:
    checks = [Check("time" if timed else "judge", node.name, tactic.name) for node, tactic in pairs]
    for (node, tactic), result in zip(pairs, children.run(checks), strict=True):
        if result.passed is not None:
            node.store_verdict(tactic, result.passed, result.detail)
        yield result


def settle(ops: Collection[Op]) -> list[CheckedNode]:
    """Gives each tactic that these ops could use a verdict, and warns of those that failed."""
    nodes = sorted(map(CheckedNode, set(ops)), key=lambda node: repr(node.op))
    unchecked = {
        (node.name, one.tactic.name): (node, one.tactic)
        for node in nodes
        for one in node.standings()
        if one.state == "unchecked"
    }
    if unchecked:
        logger.warning("Checking %d tactics against `portable`, once for this GPU", len(unchecked))
    results = judge(list(unchecked.values()), timed=False)
    for (op, tactic), result in zip(unchecked, results, strict=True):
        if result.passed is None:
            raise Error(
                f"cannot check {op}'s tactic {tactic}: {result.detail}. Run `thor-trt selftest`."
            )
    failures = {
        f"{node.name} does without tactic {one.tactic.name}, since {one.reason}"
        for node in nodes
        for one in node.standings()
        if one.state == "failed"
    }
    for failure in sorted(failures):
        logger.warning("%s. `thor-trt selftest` checks it again.", failure)
    return nodes
