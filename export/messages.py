"""Pieces of messages."""

from __future__ import annotations

_LISTED_NAMES = 8


def abridge(names: list[str]) -> str:
    rest = len(names) - _LISTED_NAMES
    return ", ".join(names[:_LISTED_NAMES]) + (f" and {rest} more" if rest > 0 else "")
