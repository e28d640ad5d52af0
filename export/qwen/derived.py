"""Tensors that the plugins want and the checkpoint does not hold, made as they are read."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from export.checkpoint import Weights
from export.plan import Recipe


class Span(NamedTuple):
    """Rows of a tensor."""

    key: str
    start: int
    stop: int


@dataclass(frozen=True)
class Derived:
    """Its spans, joined."""

    spans: tuple[Span, ...]
    plus_one: bool = False  # Added in FP32: BF16 would round a small weight away.

    def __len__(self) -> int:
        return sum(span.stop - span.start for span in self.spans)

    def __getitem__(self, rows: slice) -> Derived:
        first, last, _ = rows.indices(len(self))
        kept, offset = [], 0
        for key, start, stop in self.spans:
            low, high = max(start, start + first - offset), min(stop, start + last - offset)
            if low < high:
                kept.append(Span(key, low, high))
            offset += stop - start
        return Derived(tuple(kept), self.plus_one)


class DerivedWeights:
    """`source` as `recipes` see it, where a key may also be one of `derived`."""

    def __init__(
        self, source: Weights, derived: Mapping[str, Derived], recipes: Iterable[Recipe]
    ) -> None:
        self._source, self._derived = source, derived
        asked = {key for recipe in recipes for key in recipe.keys}
        hidden = {span.key for tensor in derived.values() for span in tensor.spans} - asked
        self.shapes = {key: shape for key, shape in source.shapes.items() if key not in hidden}
        for key, tensor in derived.items():
            self.shapes[key] = (len(tensor), *source.shapes[tensor.spans[0].key][1:])

    def tensor(self, key: str, rows: slice = slice(None)) -> Tensor:
        if key not in self._derived:
            return self._source.tensor(key, rows)
        wanted = self._derived[key][rows]
        pieces = [self._source.tensor(name, slice(*ends)) for name, *ends in wanted.spans]
        joined = torch.cat(pieces) if len(pieces) > 1 else pieces[0]
        return joined.float() + 1 if wanted.plus_one else joined
