"""One line of a benchmark's results."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Row:
    name: str
    card: str
    ours_ms: float
    peer: str
    peer_ms: float
    error: float  # Relative to the reference that the benchmark checks against.

    @property
    def ratio(self) -> float:
        return self.peer_ms / self.ours_ms
