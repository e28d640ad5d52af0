"""A stand-in for the device, so that the scheduler and the server can be loaded without a GPU."""

from __future__ import annotations

import time
import zlib
from collections.abc import Callable, Sequence

import numpy as np

from thor_trt.chat.steps import Piece, Report, Row
from thor_trt.contracts.tokens import Status

VOCABULARY = 151936
STEP_SECONDS = 0.005  # About what the 80B model takes for eight answers on an H100.


def greedy_answer(prompt: Sequence[int], count: int) -> list[int]:
    state, answer = _hashed(0, prompt), []
    for _ in range(count):
        answer.append(state % VOCABULARY)
        state = _hashed(state, answer[-1:])
    return answer


def _hashed(state: int, tokens: Sequence[int]) -> int:
    return zlib.crc32(np.array(tokens, np.int32).tobytes(), state)


class SleepingDecoder:
    """Both a `Decoder` and its `Steps`, always greedy and with no drafts.

    A slot's state is a hash of its tokens, so any mix-up changes the answer.
    """

    vocabulary, drafts, has_drafter = VOCABULARY, 0, False

    def __init__(self, context: int, slots: int, snapshots: int) -> None:
        self.decoder, self.context, self.slots, self.snapshots = self, context, slots, snapshots
        self._states, self._saved = [0] * slots, [0] * snapshots
        self._rows: list[Row] = []
        self._reports: list[Report] = []
        self._busy_until = 0.0

    def remember(self, slot: int, prompt: np.ndarray) -> None:
        """It has no penalties."""

    def read(self, tokens: Sequence[int], position: int, slot: int, *, every_row: bool) -> Piece:
        self._states[slot] = _hashed(self._states[slot] if position else 0, tokens)
        self._work()
        return Piece({}, position, slot)

    def follow(self, piece: Piece, following: Sequence[int]) -> None:
        """It has no drafter."""

    def begin(self, rows: Sequence[Row], piece: Piece | None = None) -> None:
        self._rows, self._reports = list(rows), [Report([], Status.GOES_ON, [], False)] * len(rows)

    def feed(self, drafts: int) -> Callable[[], list[Report]]:
        report = self.report()
        for row, last in zip(self._rows, self._reports, strict=True):
            if last.status == Status.GOES_ON:
                state = self._states[row.slot]
                self._states[row.slot] = _hashed(state, [state % VOCABULARY])
        self._work()
        return report

    def sample(self, uniforms: object, masks: object, drafts: int) -> None:
        for index, (row, last) in enumerate(zip(self._rows, self._reports, strict=True)):
            if last.status == Status.GOES_ON:
                self._rows[index] = row._replace(position=row.position + 1)
                status = Status.GOES_ON if row.position + 2 < row.end else Status.ENDED
                tokens = [self._states[row.slot] % VOCABULARY]
                self._reports[index] = Report(tokens, status, [], False)

    def report(self) -> Callable[[], list[Report]]:
        reports, ready_at = self._reports.copy(), self._busy_until

        def wait() -> list[Report]:
            time.sleep(max(0, ready_at - time.perf_counter()))  # As a copy from the GPU waits.
            return reports

        return wait

    def save(self, slot: int, snapshot: int) -> None:
        self._saved[snapshot] = self._states[slot]

    def restore(self, slot: int, snapshot: int) -> None:
        self._states[slot] = self._saved[snapshot]

    def copy_caches(self, slot: int, source: int, tokens: int) -> None:
        """It has none."""

    def _work(self) -> None:
        self._busy_until = max(self._busy_until, time.perf_counter()) + STEP_SECONDS
