"""One line of a benchmark's results, and the JSON file that lists them."""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any


@dataclasses.dataclass(frozen=True)
class Row:
    name: str
    card: str
    ours_ms: float
    peer: str
    peer_ms: float
    error: float  # Relative to the reference that the benchmark checks against.
    floor_ms: float | None = None
    details: Mapping[str, Any] = dataclasses.field(default_factory=dict)  # More keys for the JSON.

    @property
    def ratio(self) -> float:
        return self.peer_ms / self.ours_ms

    def with_details(self, **details: Any) -> Row:
        return dataclasses.replace(self, details={**self.details, **details})

    def to_json(self) -> dict[str, Any]:
        entry = {key: getattr(self, key) for key in _KEYS}
        return entry | {"ratio": self.ratio, **self.details}

    @staticmethod
    def from_json(entry: Mapping[str, Any]) -> Row:
        details = {key: x for key, x in entry.items() if key not in (*_KEYS, "ratio")}
        return Row(**{key: entry[key] for key in _KEYS if key in entry}, details=details)


_KEYS = [field.name for field in dataclasses.fields(Row) if field.name != "details"]


def write_entries(path: Path, entries: Iterable[Mapping[str, Any]]) -> None:
    """A row on each line. An interruption leaves the earlier file."""
    lines = ",\n".join(map(json.dumps, entries))
    partial = path.with_name(f"{path.name}.partial")
    partial.write_text(f"[\n{lines}\n]\n")
    partial.replace(path)
