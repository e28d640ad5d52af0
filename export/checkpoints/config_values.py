"""Checks on the values in a checkpoint's `config.json`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from thor_trt.errors import Error

Stored = Mapping[str, Any]


def check_fixed(stored: Stored, fixed: Stored, where: str, fix: str) -> None:
    """Each key of `fixed` must be absent or have that value."""
    for key, required in fixed.items():
        if (value := stored.get(key, required)) != required:
            raise Error(f"{where}: {key} is {value!r}; only {required!r} is supported. {fix}")


def count(stored: Stored, key: str, where: str, limit: int = 2**24) -> int:
    """The limit is there so that a damaged config fails at once."""
    value = stored.get(key)
    if type(value) is not int or value < 1:
        raise Error(f"{where}: {key} is {value!r}; it must be a positive integer.")
    if value > limit:
        raise Error(f"{where}: {key} is {value}; the limit is {limit}.")
    return value


def positive(stored: Stored, key: str, where: str, limit: float = 1) -> float:
    value: Any = stored.get(key)
    if type(value) not in (int, float) or not 0 < value < limit:
        raise Error(f"{where}: {key} is {value!r}; it must lie between 0 and {limit:g}.")
    return float(value)
