"""Times the ops that carry a state as a model runs them: in a CUDA graph, in place."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

from benchmarks.common.row import Row
from benchmarks.common.timing import Work, captured, compare

DELTA_HEADS, DELTA_LAYERS = (16, 32), 36  # Qwen3-Next-80B's.
ATTENTION_HEADS, ATTENTION_LAYERS = (16, 2), 12


def compare_layers(
    name: str, ours: Sequence[Work], peer_name: str, peer: Sequence[Work], error: float
) -> Row:
    """The time of one layer. Each has its own buffers, so all find L2 cold."""
    row = compare(name, captured(*ours), peer_name, captured(*peer), error)
    return dataclasses.replace(
        row, ours_ms=row.ours_ms / len(ours), peer_ms=row.peer_ms / len(peer)
    )
