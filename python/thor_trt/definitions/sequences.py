"""What the ops that carry a state from call to call make of `lengths`, `positions` and `slots`."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from torch import Tensor


class Row(NamedTuple):
    row: int
    slot: int
    length: int
    position: int


def rows_with_state(tensors: Mapping[str, Tensor], pool: int) -> Iterator[Row]:
    """With `slots`, a padding row has no state, since its slot may be another row's."""
    lengths = tensors["lengths"].clamp(0, tensors["x"].shape[1]).tolist()
    slots = tensors["slots"].tolist() if "slots" in tensors else None
    for row, position in enumerate(tensors["positions"].clamp(min=0).tolist()):
        if slots is None:
            yield Row(row, row, lengths[row], position)
        elif lengths[row] and 0 <= slots[row] < pool:
            yield Row(row, slots[row], lengths[row], position)
