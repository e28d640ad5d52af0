"""Continuous batching: one thread owns the decoder, and answers join and leave between its steps.

Each round feeds one piece of one prompt, and then one token of every running answer. The device
idles from the end of a step until the next has started, so only sampling happens in that gap.
Tokens go to their readers afterwards, while the device works.
"""

from __future__ import annotations

import contextlib
import functools
import logging
import threading
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from queue import SimpleQueue
from typing import Literal

import numpy as np

from thor_trt.chat.decoder import Decoder, DevicePrediction
from thor_trt.chat.generation import Channel, FinishReason, Generation, Request, Token, scored
from thor_trt.chat.sampling import Draw
from thor_trt.chat.state_pool import StatePool
from thor_trt.errors import Closed, Error, MachineFault, OutOfMemory, QueueFull
from thor_trt.models.qwen import LOGIT_ROWS, PREFILL_TOKENS

logger = logging.getLogger(__name__)

_NO_SLOT = -1

State = Literal["ready", "failed", "closed"]
CLOSED = "this model is closed. Open the bundle again with thor_trt.LanguageModel."


@dataclass(frozen=True)
class Counters:
    running: int  # Requests that have a slot.
    waiting: int
    free_slots: int  # How many more could run now.
    cached_tokens: int  # In the slots that are idle.
    # The rest are totals since the model was opened.
    prompt_tokens: int
    reused_tokens: int
    generated_tokens: int
    steps: int
    host_seconds: float  # Spent starting steps and sampling, while the device has nothing to do.


class _Sequence:
    def __init__(self, request: Request, channel: Channel) -> None:
        self.request, self.channel = request, channel
        self.prompt = np.array(request.prompt, np.int32)
        self.tokens = list(request.prompt)  # Then the answer's too.
        self.slot = _NO_SLOT
        self.fed = 0
        self.started = self.first_token = 0.0
        # A piece's length changes its rounding, so the cuts follow from the prompt alone.
        length, self.reuses = len(self.prompt), request.on_prompt_logits is None
        size = PREFILL_TOKENS if self.reuses else LOGIT_ROWS
        branches = {x for x in request.branches if 0 < x < length and self.reuses}
        self.cuts = sorted({*range(size, length, size), *branches, length})
        # The cut before a branch serves another question at the end of the same long text.
        self.saved_at = branches | {x - x % size for x in branches}


class Scheduler:
    """`release` is called when the thread ends, once it has dropped the decoder."""

    def __init__(
        self,
        decoder: Decoder,
        max_sequences: int,
        max_waiting: int | None = None,
        release: Callable[[], None] = lambda: None,
    ) -> None:
        self.state: State = "ready"
        self._decoder, self._pool, self._release = decoder, StatePool(decoder), release
        self._max_sequences, self._max_waiting = max_sequences, max_waiting
        self._inbox: SimpleQueue[_Sequence | None] = SimpleQueue()  # None only wakes the thread.
        self._door = threading.Lock()  # So that nothing is submitted after the last was refused.
        self._closing, self._refusal = False, CLOSED
        self._waiting: deque[_Sequence] = deque()
        self._reading: deque[_Sequence] = deque()  # Their prompts are being fed, in turn.
        self._answering: list[_Sequence] = []
        self._outbox: list[tuple[_Sequence, Token | FinishReason | Error, np.ndarray | None]] = []
        self._submitted = self._ended = self._running = 0
        self._prompt_tokens = self._reused_tokens = self._generated_tokens = self._steps = 0
        self._host_seconds = 0.0
        self._thread = threading.Thread(target=self._run, name="thor-trt scheduler", daemon=True)
        self._thread.start()

    def submit(self, request: Request, owner: object = None) -> Generation:
        """Returns at once. The result keeps `owner` alive until it ends."""
        channel = Channel(functools.partial(self._inbox.put, None))
        sequence = _Sequence(request, channel)
        generation = Generation(channel, len(request.prompt), owner)
        with self._door:
            self.require_ready()
            beyond_slots = self._submitted - self._ended - self._max_sequences
            if self._max_waiting is not None and beyond_slots >= self._max_waiting:
                raise QueueFull(f"{beyond_slots} requests are waiting already. Try again later.")
            self._submitted += 1
            self._inbox.put(sequence)
        return generation

    def require_ready(self) -> None:
        if self.state != "ready":
            raise self._refused()

    def counters(self) -> Counters:
        running, pool = self._running, getattr(self, "_pool", None)
        return Counters(
            running,
            max(0, self._submitted - self._ended - running),
            self._max_sequences - running if pool else 0,
            pool.cached_tokens() if pool else 0,
            self._prompt_tokens,
            self._reused_tokens,
            self._generated_tokens,
            self._steps,
            self._host_seconds,
        )

    def close(self, timeout: float | None = None) -> None:
        """Waits for the step that has begun. Answers that have not ended raise Closed."""
        self._closing = True
        self._inbox.put(None)
        if threading.current_thread() is not self._thread:  # The collector runs in any thread.
            self._thread.join(timeout)

    def _refused(self) -> Error:
        return MachineFault(self._refusal) if self.state == "failed" else Closed(CLOSED)

    def _run(self) -> None:
        state: State = "closed"
        try:
            while not self._closing:
                self._round()
        except BaseException as error:  # Whatever it is, no reader may be left waiting.
            if not isinstance(error, Error):
                logger.exception("The language model failed.")
            state, self._refusal = "failed", f"the model failed, and must be opened again: {error}"
        with self._door:
            self.state = state
        self._collect()
        self._deliver()
        left = [*self._answering, *self._reading, *self._waiting]
        self._answering, self._reading, self._waiting = [], deque(), deque()
        self._ended, self._running = self._submitted, 0
        for sequence in left:
            sequence.channel.send(self._refused())
        del self._decoder, self._pool  # First, so that the backend can return their memory.
        release, self._release = self._release, lambda: None
        # After a fault of the GPU's, freeing its memory fails too.
        with contextlib.suppress(Exception) if state == "failed" else contextlib.nullcontext():
            release()

    def _round(self) -> None:
        idle = not (self._answering or self._reading or self._waiting)
        if idle or not self._inbox.empty():
            self._collect(wait=idle)
            self._drop_cancelled()
        if self._waiting and self._running < self._max_sequences:
            self._deliver()
            self._admit()
        if self._reading:
            self._deliver()
            self._read_piece()
        if self._answering:
            self._step()
        if not self._answering:
            self._deliver()

    def _collect(self, *, wait: bool = False) -> None:
        while wait or not self._inbox.empty():
            wait = False
            if sequence := self._inbox.get():
                self._waiting.append(sequence)

    def _drop_cancelled(self) -> None:
        for group in self._waiting, self._reading, self._answering:
            for sequence in [x for x in group if x.channel.cancelled]:
                group.remove(sequence)
                self._end(sequence, "cancelled")

    def _admit(self) -> None:
        sequence = self._waiting[0]
        prompt, reuses = sequence.prompt, sequence.reuses
        # Two long prompts in turn would both be late, and could not share their beginning.
        if self._reading and len(prompt) - reuses * self._pool.reusable(prompt) > PREFILL_TOKENS:
            return
        sequence.started = time.perf_counter()
        sequence.slot, sequence.fed = self._pool.take(prompt, sequence.saved_at, reuse=reuses)
        sequence.channel.reused_tokens = sequence.fed
        self._reading.append(self._waiting.popleft())
        self._running += 1
        self._prompt_tokens += len(prompt)
        self._reused_tokens += sequence.fed

    def _read_piece(self) -> None:
        sequence = self._reading[0]  # It stays listed while it is fed, so that a fault reaches it.
        request = sequence.request
        try:
            prediction = self._feed(sequence)
        except OutOfMemory as error:  # A piece's activations, which only this slot has touched.
            self._end(self._reading.popleft(), OutOfMemory(str(error)))
            return
        if sequence.fed < len(request.prompt):
            self._reading.rotate(-1)
        elif request.max_new_tokens:
            draw = Draw([request.sampler])
            self._answering += self._advance([sequence], draw, prediction, prediction.candidates())
            self._reading.popleft()
        else:
            self._end(self._reading.popleft(), "length")

    def _feed(self, sequence: _Sequence) -> DevicePrediction:
        """The next piece of its prompt."""
        start, slot = sequence.fed, sequence.slot
        end = sequence.fed = next(cut for cut in sequence.cuts if cut > start)
        if listener := sequence.request.on_prompt_logits:
            outputs = self._decoder.predict_each(sequence.tokens[start:end], start, slot).outputs
            listener(start, outputs["logits"].numpy())
            return DevicePrediction({x: outputs[x][end - start - 1 : end - start] for x in outputs})
        prediction = self._decoder.predict(sequence.tokens[start:end], start, slot)
        if end in sequence.saved_at:
            self._pool.save(slot, end)
        return prediction

    def _step(self) -> None:
        batch, start = self._answering, time.perf_counter()
        slots = [x.slot for x in batch]
        prediction = self._decoder.step(
            [x.tokens[-1] for x in batch], [x.fed for x in batch], slots
        )
        launched = time.perf_counter()
        for sequence in batch:
            sequence.fed += 1
        self._deliver()
        draw = Draw([x.request.sampler for x in batch])
        candidates = prediction.candidates()
        returned = time.perf_counter()
        self._answering = self._advance(batch, draw, prediction, candidates)
        self._steps += 1
        self._host_seconds += launched - start + time.perf_counter() - returned

    def _advance(
        self,
        batch: list[_Sequence],
        draw: Draw,
        prediction: DevicePrediction,
        candidates: tuple[np.ndarray, np.ndarray],
    ) -> list[_Sequence]:
        """Gives each its next token, and returns those that go on."""
        tokens = draw.choose(*candidates, prediction.logits)
        now, context, going_on = time.perf_counter(), self._decoder.context, []
        for row, (sequence, token) in enumerate(zip(batch, tokens, strict=True)):
            request, channel = sequence.request, sequence.channel
            if not sequence.first_token:
                sequence.first_token, channel.prefill_seconds = now, now - sequence.started
            channel.decode_seconds = seconds = now - sequence.first_token
            if isinstance(token, Error):
                self._end(sequence, token)
            elif token in request.stop_tokens:
                self._end(sequence, "stop")
            else:
                sequence.tokens.append(token)
                self._generated_tokens += 1
                logits = None if request.logprobs is None else prediction.logits(row)
                self._outbox.append((sequence, Token(token, seconds), logits))
                length = sequence.fed + 1
                if length > context or length - len(request.prompt) >= request.max_new_tokens:
                    self._end(sequence, "length")
                else:
                    going_on.append(sequence)
        return going_on

    def _end(self, sequence: _Sequence, reason: FinishReason | Error) -> None:
        if sequence.slot != _NO_SLOT:
            reusable = sequence.reuses and not isinstance(reason, Error)
            self._pool.release(sequence.slot, sequence.tokens[: sequence.fed] if reusable else ())
            self._running -= 1
        self._ended += 1
        self._outbox.append((sequence, reason, None))

    def _deliver(self) -> None:
        outbox, self._outbox = self._outbox, []
        for sequence, event, logits in outbox:
            if logits is not None and isinstance(event, Token):
                event = scored(event.id, logits, sequence.request.logprobs or 0, event.seconds)
            sequence.channel.events.put(event)
        for sequence, _, _ in outbox:  # Only now, so that one waking finds the whole step's tokens.
            sequence.channel.wake()
