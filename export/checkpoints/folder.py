"""A repository in a local folder."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any


@dataclass(frozen=True)
class Folder:
    path: Path
    origin: dict[str, Any]  # What a manifest may say about it: never a path.

    def describe(self, name: str) -> str:
        return str(self.path / name)

    def has(self, name: str) -> bool:
        return (self.path / name).is_file()

    def names(self, folder: str = "") -> list[str]:
        return sorted(path.name for path in (self.path / folder).glob("[!.]*") if path.exists())

    def download_bytes(self, names: Iterable[str]) -> int:
        return 0

    def fetch(self, name: str) -> Path:
        return self.path / name
