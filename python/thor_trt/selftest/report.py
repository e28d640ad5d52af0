"""The whole self-test, and its table."""

from __future__ import annotations

import collections
import logging
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

from thor_trt import contracts
from thor_trt.errors import Error
from thor_trt.kernels import children, tactics
from thor_trt.kernels.children import Check, Result
from thor_trt.kernels.node import CheckedNode
from thor_trt.machine import description

logger = logging.getLogger(__name__)

_ENGINE_CHECKS = "thor_trt.selftest.engine"
_WORDS = {True: "passed", False: "FAILED", None: "ERROR"}


@dataclass(frozen=True)
class Row:
    op: str
    subject: str  # A tactic, the engine, or a step in making a whole model.
    arithmetic: str
    result: Result


def run(*, quick: bool = False) -> bool:
    """Prints the report, and says whether everything passed."""
    nodes = [CheckedNode(CheckedNode(op()).cases()[0]) for op in contracts.OPS.values()]
    subject, folder = nodes[0].verdict_place()
    rows = _check_tactics(nodes)
    facts = description.describe() | {"GPU": subject, "Verdicts": folder}
    if left_out := _left_out(nodes):
        facts["Left out"] = left_out
    has_engines, facts["TensorRT"] = _find_tensorrt()
    if has_engines:
        rows += _check_engines(nodes)
        if quick:
            facts["Miniatures"] = "not checked (--quick)"
        else:
            rows += _check_models()
    failed = sum(not row.result.passed for row in rows)
    print(*(f"- {name}: {fact}" for name, fact in facts.items()), sep="\n")
    print(f"\n{_table(rows)}\n")
    print(f"{len(rows) - failed} of {len(rows)} checks passed.")
    if failed or has_engines is None:
        print("Paste this into a bug report. docs/guide/troubleshooting.md says what still works.")
    return not failed and has_engines is not None


def _check_tactics(nodes: Sequence[CheckedNode]) -> list[Row]:
    pairs = [
        (node, one.tactic)
        for node in nodes
        for one in node.standings()
        # `portable` judges the others, so it is checked even where it is left out.
        if one.state != "unavailable" or one.tactic.name == "portable"
    ]
    rows = []
    for (node, tactic), result in zip(pairs, tactics.judge(pairs, timed=True), strict=True):
        rows.append(Row(node.name, tactic.name, tactic.arithmetic, result))
        logger.info(
            "[%d/%d] %s %s: %s",
            len(rows),
            len(pairs),
            node.name,
            tactic.name,
            _WORDS[result.passed],
        )
    return rows


def _left_out(nodes: Sequence[CheckedNode]) -> str:
    """The tactics that were not checked, by reason."""
    names = collections.defaultdict(set)
    for one in (one for node in nodes for one in node.standings()):
        if one.state == "unavailable" and one.tactic.name != "portable":
            names[one.reason].add(one.tactic.name)
    return "; ".join(f"{', '.join(sorted(found))} ({reason})" for reason, found in names.items())


def _find_tensorrt() -> tuple[bool | None, str]:
    """Whether engines can be checked: None if TensorRT is here but unusable."""
    if find_spec("tensorrt") is None:
        return False, "not installed, so no engine was checked"
    from thor_trt.runtime.trt import installation

    try:
        trt = installation.import_tensorrt()
        installation.check_plugin_library(trt)
    except Error as error:
        return None, f"FAILED: {error}"
    return True, trt.__version__


def _check_engines(nodes: Sequence[CheckedNode]) -> list[Row]:
    rows = []
    with tempfile.TemporaryDirectory(prefix="thor-trt-") as folder:
        for node in nodes:
            path = str(Path(folder, f"{node.name}.engine"))
            (result,) = children.run([Check("build", node.name, path, _ENGINE_CHECKS)])
            if result.passed:
                (result,) = children.run([Check("run", node.name, path, _ENGINE_CHECKS)])
            rows.append(
                Row(node.name, "TensorRT engine", "", Result(bool(result.passed), result.detail))
            )
            logger.info("%s in an engine: %s", node.name, _WORDS[bool(result.passed)])
    return rows


def _check_models() -> list[Row]:
    from thor_trt.selftest import models

    rows = []
    for model, step, result in models.check():
        rows.append(Row(model, step, "", result))
        logger.info("%s, %s: %s", model, step, _WORDS[result.passed])
    return rows


def _table(rows: Sequence[Row]) -> str:
    """Markdown, aligned for a terminal too."""
    portable = {row.op: row.result.milliseconds for row in rows if row.subject == "portable"}
    lines = [["Op", "Tactic", "Arithmetic", "Result", "ms", "Speed-up", "Detail"]]
    for row in rows:
        time, base = row.result.milliseconds, portable.get(row.op)
        times = f"{time:.3f}" if time else "", f"{base / time:.2f}" if time and base else ""
        detail = " ".join(row.result.detail.replace("|", "/").split())
        lines.append(
            [row.op, row.subject, row.arithmetic, _WORDS[row.result.passed], *times, detail]
        )
    widths = [*(max(map(len, column)) for column in list(zip(*lines, strict=True))[:-1]), 6]
    lines.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in lines)
