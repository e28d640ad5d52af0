"""The options of a build."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from engines.profiles import Size


@dataclass(frozen=True)
class Request:
    sizes: Sequence[Size] | None = None
    frames: int | None = None
    max_context: int | None = None
    embed_weights: bool = False
    allow_portable: bool = False

    def words(self) -> list[str]:
        """As they are given on the command line."""
        words = [word for size in self.sizes or () for word in ("--size", str(size))]
        if self.frames is not None:
            words += ["--frames", str(self.frames)]
        if self.max_context is not None:
            words += ["--max-context", str(self.max_context)]
        if self.embed_weights:
            words.append("--embed-weights")
        if self.allow_portable:
            words.append("--allow-portable")
        return words
