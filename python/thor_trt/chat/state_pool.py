"""Which tokens each of a decoder's slots holds, so that a prompt is fed only from where it is new.

Attention's caches can be cut back to any position, but DeltaNet's state cannot. So a prompt resumes
either where an idle slot stopped, or at a snapshot: the recurrent state after some prefix. A
snapshot has no keys and values of its own, and lasts while any slot holds those of its prefix.
"""

from __future__ import annotations

import itertools
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from thor_trt.chat.decoder import Decoder

_NOTHING = np.empty(0, np.int32)


@dataclass(eq=False)
class _Slot:
    index: int
    tokens: np.ndarray  # If it is busy, the prompt. If not, all that it was fed.
    busy: bool = False
    used: int = 0


@dataclass(eq=False)
class _Snapshot:
    index: int
    length: int = 0
    holders: set[int] = field(default_factory=set)  # The slots with its caches. Free if none.
    used: int = 0


class _Match(NamedTuple):
    length: int
    source: _Slot | None = None
    snapshot: _Snapshot | None = None  # None if the source's own state is at `length`.


class StatePool:
    """Slots and snapshots are both given up in the order of their last use."""

    def __init__(self, decoder: Decoder) -> None:
        self._decoder, self._clock = decoder, itertools.count(1)
        self._slots = [_Slot(index, _NOTHING) for index in range(decoder.slots)]
        self._snapshots = [_Snapshot(index) for index in range(decoder.snapshots)]

    def cached_tokens(self) -> int:
        """What the idle slots hold. Any thread may ask."""
        return sum(len(slot.tokens) for slot in self._slots if not slot.busy)

    def reusable(self, prompt: np.ndarray) -> int:
        return self._match(prompt).length

    def take(self, prompt: np.ndarray, wanted: Collection[int], *, reuse: bool) -> tuple[int, int]:
        """An idle slot, and how much of `prompt` it now holds.

        The last snapshot up to each of the lengths `wanted` counts as used too.
        """
        length, source, snapshot = self._match(prompt) if reuse else _Match(0)
        held = [x for x in self._snapshots if source and source.index in x.holders]
        inherited = [x for x in held if x.length <= length]
        if source and not source.busy and len(inherited) == len(held):
            slot = source
        else:  # The source goes on to another conversation's snapshots, so it is spared.
            slot = min((x for x in self._slots if not x.busy), key=lambda x: x.used)
        if source and slot is not source:
            self._decoder.copy_caches(slot.index, source.index, length)
        if snapshot:
            self._decoder.restore(slot.index, snapshot.index)
        self._disown(slot)
        lengths = [x.length for x in inherited]
        useful = {max((x for x in lengths if x <= end), default=0) for end in (*wanted, length)}
        for kept in inherited:
            if kept.length in useful:
                kept.used = next(self._clock)
            elif not kept.holders:  # Or one long conversation would push out all the others.
                kept.used = 0
            kept.holders.add(slot.index)
        slot.tokens, slot.busy = prompt, True
        return slot.index, length

    def save(self, slot: int, length: int) -> None:
        """Takes a snapshot of a slot that has just been fed `length` tokens of its prompt."""
        if self._snapshots:
            snapshot = min(self._snapshots, key=lambda x: (bool(x.holders), x.used))
            snapshot.length, snapshot.holders, snapshot.used = length, {slot}, next(self._clock)
            self._decoder.save(slot, snapshot.index)

    def release(self, index: int, tokens: Sequence[int]) -> None:
        """`tokens` are all that the slot was fed, or none if its state is not to be reused."""
        slot = self._slots[index]
        slot.tokens, slot.busy = np.array(tokens, np.int32), False
        slot.used = next(self._clock) if tokens else 0
        if not tokens:
            self._disown(slot)

    def _disown(self, slot: _Slot) -> None:
        for snapshot in self._snapshots:
            snapshot.holders.discard(slot.index)

    def _match(self, prompt: np.ndarray) -> _Match:
        """The last token is never matched, since only feeding a token gives logits."""
        shared = [_shared_length(slot.tokens, prompt[:-1]) for slot in self._slots]
        matches = [_Match(0)]
        matches += (
            _Match(length, slot)
            for slot, length in zip(self._slots, shared, strict=True)
            if not slot.busy and length == len(slot.tokens)
        )
        for snapshot in self._snapshots:
            holders = [self._slots[x] for x in snapshot.holders if shared[x] >= snapshot.length]
            if holders:
                source = min(holders, key=lambda x: (x.busy, -shared[x.index]))
                matches.append(_Match(snapshot.length, source, snapshot))
        return max(matches, key=lambda x: x.length)


def _shared_length(a: np.ndarray, b: np.ndarray) -> int:
    length = min(len(a), len(b))
    differs = a[:length] != b[:length]
    return int(differs.argmax()) if differs.any() else length
