"""A stand-in for the decoder, so that the scheduler and the server can be loaded without a GPU."""

from __future__ import annotations

import time
import zlib
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from thor_trt.models.qwen import CANDIDATES

VOCABULARY = 151936
STEP_SECONDS = 0.005  # About what the 80B model takes for eight answers on an H100.
_RANKS = np.arange(CANDIDATES)


def greedy_answer(prompt: Sequence[int], count: int) -> list[int]:
    state, answer = _hashed(0, prompt), []
    for _ in range(count):
        answer.append(state % VOCABULARY)
        state = _hashed(state, answer[-1:])
    return answer


def _hashed(state: int, tokens: Sequence[int]) -> int:
    return zlib.crc32(np.array(tokens, np.int32).tobytes(), state)


class _Prediction(NamedTuple):
    states: list[int]
    ready_at: float

    def candidates(self) -> tuple[np.ndarray, np.ndarray]:
        ids = (np.array(self.states)[:, None] + _RANKS) % VOCABULARY
        logits = np.tile(_RANKS.astype(np.float32) / -4, (len(ids), 1))
        time.sleep(max(0, self.ready_at - time.perf_counter()))  # As a copy from the GPU waits.
        return ids, logits

    def logits(self, row: int = 0) -> np.ndarray:
        return np.roll(np.arange(VOCABULARY, dtype=np.float32) / -4, self.states[row] % VOCABULARY)


class SleepingDecoder:
    """A slot's state is a hash of its tokens, so any mix-up changes the answer."""

    vocabulary = VOCABULARY

    def __init__(self, context: int, slots: int, snapshots: int) -> None:
        self.context, self.slots, self.snapshots = context, slots, snapshots
        self._states, self._saved = [0] * slots, [0] * snapshots

    def step(
        self, tokens: Sequence[int], positions: Sequence[int], slots: Sequence[int]
    ) -> _Prediction:
        states = list(map(self._feed, ([x] for x in tokens), positions, slots))
        return _Prediction(states, time.perf_counter() + STEP_SECONDS)

    def predict(self, tokens: Sequence[int], position: int = 0, slot: int = 0) -> _Prediction:
        return _Prediction([self._feed(tokens, position, slot)], time.perf_counter() + STEP_SECONDS)

    def save(self, slot: int, snapshot: int) -> None:
        self._saved[snapshot] = self._states[slot]

    def restore(self, slot: int, snapshot: int) -> None:
        self._states[slot] = self._saved[snapshot]

    def copy_caches(self, slot: int, source: int, tokens: int) -> None:
        """It has none."""

    def _feed(self, tokens: Sequence[int], position: int, slot: int) -> int:
        self._states[slot] = _hashed(self._states[slot] if position else 0, tokens)
        return self._states[slot]
