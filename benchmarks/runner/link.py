"""A benchmark's link to the scheduler. With no scheduler, nothing is sent and nothing waits."""

from __future__ import annotations

import contextlib
import functools
import json
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection
from typing import Any, ParamSpec

from benchmarks.common.row import Row

_Arguments = ParamSpec("_Arguments")

_scheduler: Connection | None = None
_has_turn = False


def connect(scheduler: Connection) -> None:
    global _scheduler
    _scheduler = scheduler


def is_connected() -> bool:
    return _scheduler is not None


def has_turn() -> bool:
    return _has_turn


def tell(kind: str, **values: Any) -> None:
    if _scheduler:
        _scheduler.send_bytes(json.dumps({"kind": kind, **values}).encode())


def ask(kind: str, **values: Any) -> dict[str, Any]:
    """Waits until the scheduler agrees."""
    tell(kind, **values)
    return json.loads(_scheduler.recv_bytes()) if _scheduler else {}


def share(**values: Any) -> dict[str, Any]:
    """Gives all that the benchmarks of this run have shared so far."""
    return ask("shared", values=values)


@contextlib.contextmanager
def turn() -> Iterator[bool]:
    """Inside, all other benchmarks are stopped. It gives whether any were stopped just now."""
    global _has_turn
    if _has_turn:
        yield False
        return
    stopped_others = ask("turn").get("stopped_others", False)
    _has_turn = True
    try:
        yield stopped_others
    finally:
        _has_turn = False
        tell("end of turn")


def reported(measure: Callable[_Arguments, Iterator[Row]]) -> Callable[_Arguments, list[Row]]:
    """Sends each row as it is measured, so that a later failure does not lose it."""

    @functools.wraps(measure)
    def collect(*arguments: _Arguments.args, **options: _Arguments.kwargs) -> list[Row]:
        rows = []
        for row in measure(*arguments, **options):
            tell("row", row=row.to_json())
            rows.append(row)
        return rows

    return collect
