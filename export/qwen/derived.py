"""Tensors that the plugins want and the checkpoint does not hold, made as they are read."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from export.checkpoints.stored_tensor import Storage
from export.checkpoints.weights import Weights, has_codes, storage_of
from export.rounding.matrices import blaming
from export.rounding.quantise import QuantisedMatrix, largest_magnitude
from export.surgery.plan import Recipe
from thor_trt.models.qwen import PART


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
        for span, piece in zip(wanted.spans, pieces, strict=True):
            with blaming(PART, span.key):  # The writer would blame a name that no file has.
                largest_magnitude(piece)
        joined = torch.cat(pieces) if len(pieces) > 1 else pieces[0]
        return joined.float() + 1 if wanted.plus_one else joined

    def origin(self, key: str) -> str:
        """The source's key. A matrix that is to be quantised takes all its rows from one."""
        if key not in self._derived:
            return key
        (origin,) = {span.key for span in self._derived[key].spans}
        return origin

    def storage(self, key: str) -> Storage:
        return storage_of(self._source, self.origin(key))

    def quantised(self, key: str, rows: slice = slice(None)) -> QuantisedMatrix:
        """Scales belong to rows or to the whole matrix, so moving rows rounds nothing."""
        assert has_codes(self._source)
        if key not in self._derived:
            return self._source.quantised(key, rows)
        spans = self._derived[key][rows].spans
        pieces = [self._source.quantised(name, slice(*ends)) for name, *ends in spans]
        return QuantisedMatrix(
            torch.cat([piece.codes for piece in pieces]),
            pieces[0].global_scale,
            _join([piece.block_scales for piece in pieces]),
            _join([piece.row_scales for piece in pieces]),
        )

    def input_bound(self, key: str) -> float | None:
        assert has_codes(self._source)
        return self._source.input_bound(self.origin(key))


def _join(pieces: list[Tensor | None]) -> Tensor | None:
    present = [piece for piece in pieces if piece is not None]
    return torch.cat(present) if present else None
