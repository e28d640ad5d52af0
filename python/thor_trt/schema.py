"""Checks the shape and the ranges of JSON that we stored.

A schema is one of: a type; a `range` of integers; a `Between`; a set of strings; a list with a
schema for each element; an `Each`; a `Maybe`; or a dict of schemas by key, which allows other keys.
"""

from __future__ import annotations

import json
from dataclasses import dataclass
from typing import Any

_MAX_DEPTH = 32


@dataclass(frozen=True)
class Between:
    """Any number from `least` to `most`."""

    least: float
    most: float


@dataclass(frozen=True)
class Each:
    """A list or an object of any length, whose values all follow `schema`."""

    kind: type
    schema: Any


@dataclass(frozen=True)
class Maybe:
    """It may also be null, or be left out."""

    schema: Any


def parse(text: bytes) -> Any:
    """Raises ValueError, also for nesting so deep that whoever walks it would overflow."""
    try:
        value = json.loads(text)
    except RecursionError:
        raise ValueError("it is nested too deeply") from None
    level = [value]
    for _ in range(_MAX_DEPTH):
        level = [child for parent in level for child in _children(parent)]
    if level:
        raise ValueError("it is nested too deeply")
    return value


def check(value: Any, schema: Any, where: str) -> None:
    """Raises ValueError, naming the first place that does not follow the schema."""
    if isinstance(schema, Maybe):
        if value is not None:
            check(value, schema.schema, where)
    elif isinstance(schema, dict):
        check(value, dict, where)
        for key, inner in schema.items():
            if key not in value and not isinstance(inner, Maybe):
                raise ValueError(f"{where} has no {key!r}")
            check(value.get(key), inner, f"{where}.{key}")
    elif isinstance(schema, Each):
        check(value, schema.kind, where)
        for key, element in value.items() if schema.kind is dict else enumerate(value):
            check(element, schema.schema, f"{where}[{key!r}]")
    elif isinstance(schema, list):
        check(value, list, where)
        if len(value) != len(schema):
            raise ValueError(f"{where} must have {len(schema)} elements")
        for index, inner in enumerate(schema):
            check(value[index], inner, f"{where}[{index}]")
    elif demand := _unmet(value, schema):
        raise ValueError(f"{where} must be {demand}")


def _unmet(value: Any, schema: Any) -> str | None:
    if isinstance(schema, range):
        met = type(value) is int and value in schema
        return None if met else f"an integer from {schema[0]} to {schema[-1]}"
    if isinstance(schema, Between):
        met = type(value) in (int, float) and schema.least <= value <= schema.most
        return None if met else f"a number from {schema.least:g} to {schema.most:g}"
    if isinstance(schema, set):
        met = type(value) is str and value in schema
        return None if met else f"one of {', '.join(sorted(schema))}"
    return None if type(value) is schema else f"of type {schema.__name__}"


def _children(value: Any) -> Any:
    return value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
