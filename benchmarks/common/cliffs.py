"""Judges each step of a sweep over sizes."""

from __future__ import annotations

from benchmarks.common.row import Row

_TIME_SLACK, _MEMORY_SLACK = 1.3, 1.1
_NEGLIGIBLE_BYTES = 16 << 20  # Padding to whole tiles.


def flags(smaller: Row, larger: Row) -> list[str]:
    """What is wrong between two neighbouring sizes. Both rows have `tokens` and `peak_bytes`."""
    before, after = smaller.details, larger.details
    tokens, time = after["tokens"] / before["tokens"], larger.ours_ms / smaller.ours_ms
    floor = larger.floor_ms / smaller.floor_ms if larger.floor_ms and smaller.floor_ms else 1
    found, since = [], f"of {before['tokens']} tokens"
    if time > _TIME_SLACK * max(tokens, floor) or time < 1 / _TIME_SLACK:
        found.append(f"cliff: {time:.2f}x the time {since}")
    if after["peak_bytes"] > _MEMORY_SLACK * tokens * before["peak_bytes"] + _NEGLIGIBLE_BYTES:
        memory = after["peak_bytes"] / max(before["peak_bytes"], 1)
        found.append(f"memory: {memory:.2f}x that {since}")
    return found
