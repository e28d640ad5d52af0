"""A request to the scheduler, and the stream of tokens that answers it."""

from __future__ import annotations

import asyncio
import contextlib
import copy
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from queue import SimpleQueue
from typing import Literal, NamedTuple, Self

import numpy as np

from thor_trt.chat.sampling import Sampler
from thor_trt.errors import Error

FinishReason = Literal["stop", "length", "cancelled"]


class Token(NamedTuple):
    id: int
    seconds: float = 0.0  # From the answer's first token until this one was chosen.
    logprob: float | None = None  # The model's own, before penalties, masks and temperature.
    top: tuple[tuple[int, float], ...] = ()  # The likeliest ids with theirs, best first.
    drafted: bool = False  # It was guessed ahead, and so cost no step of its own.


def scored(token: Token, logits: np.ndarray, top: int) -> Token:
    logits = logits.astype(np.float32, copy=False)
    shifted = logits - logits.max()
    total = float(np.log(np.exp(shifted).sum(dtype=np.float64)))
    token = token._replace(logprob=float(shifted[token.id]) - total)
    if not top:
        return token
    # BF16 logits often tie. The lowest id then comes first, as it does in a greedy answer.
    ids = np.flatnonzero(shifted >= np.partition(shifted, -top)[-top])
    best = ids[np.argsort(-shifted[ids], kind="stable")[:top]].tolist()
    return token._replace(top=tuple((x, float(shifted[x]) - total) for x in best))


@dataclass(frozen=True)
class Request:
    prompt: list[int]
    sampler: Sampler
    max_new_tokens: int  # With 0, the prompt is only read.
    stop_tokens: frozenset[int] = frozenset()
    branches: Sequence[int] = ()  # The lengths at which later prompts may part from this one.
    logprobs: int | None = None  # How many of the likeliest tokens to give with each.
    # Gets a position and the logits of the tokens from there, until it has had the whole prompt's.
    on_prompt_logits: Callable[[int, np.ndarray], None] | None = None


@dataclass(eq=False)
class Channel:
    """What the scheduler and a reader share. It takes no lock, so a finaliser may use it."""

    notify_scheduler: Callable[[], None]
    events: SimpleQueue[Token | FinishReason | Error] = field(default_factory=SimpleQueue)
    wake_reader: Callable[[], object] | None = None  # Only the reader sets it.
    cancelled: bool = False
    reused_tokens: int = 0
    prefill_seconds: float = 0.0
    decode_seconds: float = 0.0

    def send(self, event: Token | FinishReason | Error) -> None:
        self.events.put(event)
        self.wake()

    def wake(self) -> None:
        if (wake := self.wake_reader) and not self.events.empty():
            with contextlib.suppress(RuntimeError):  # The reader's event loop has closed.
                wake()


class _Doorbell:
    """Wakes all the readers of one event loop at once, since each waking hands the GIL over."""

    _of_thread = threading.local()

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.loop, self._rung = loop, False
        self.waiting: dict[Channel, asyncio.Future[None]] = {}

    @classmethod
    def here(cls) -> _Doorbell:
        loop, bell = asyncio.get_running_loop(), getattr(cls._of_thread, "bell", None)
        if bell is None or bell.loop is not loop:
            bell = cls._of_thread.bell = cls(loop)
        return bell

    def ring(self) -> None:
        if not self._rung:
            self._rung = True
            self.loop.call_soon_threadsafe(self._answer)

    def _answer(self) -> None:
        self._rung = False
        for channel, arrival in self.waiting.items():
            if not (channel.events.empty() or arrival.done()):
                channel.wake_reader = None
                arrival.set_result(None)


class Generation:
    """An answer's tokens, without the stop token, for one reader: use `for` or `async for`.

    Tokens are made whether or not they are read. Dropping this object cancels them.
    """

    def __init__(self, channel: Channel, prompt_tokens: int, owner: object) -> None:
        self._channel, self._owner = channel, owner  # The model lives until the answer ends.
        self._error: Error | None = None
        self.prompt_tokens = prompt_tokens
        self.prompt_logprobs: list[Token] = []  # From the second token on, if they were asked for.
        self.finish_reason: FinishReason | None = None  # Set once the reader has had every token.

    @property
    def reused_tokens(self) -> int:
        return self._channel.reused_tokens

    @property
    def prefill_seconds(self) -> float:
        return self._channel.prefill_seconds

    @property
    def decode_seconds(self) -> float:
        return self._channel.decode_seconds

    def cancel(self) -> None:
        """Frees the slot after the running step, and ends the reading. Any thread may call it."""
        channel = self._channel
        if not (self.finish_reason or self._error or channel.cancelled):
            channel.cancelled, self.finish_reason = True, "cancelled"
            channel.notify_scheduler()
            channel.send("cancelled")
            self._owner = None

    def __del__(self) -> None:
        self.cancel()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.cancel()

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Token:
        if token := self._receive():
            return token
        raise StopIteration

    def __aiter__(self) -> Self:
        return self

    @property
    def has_arrived(self) -> bool:
        """The next token, or the end, can be read without waiting."""
        return not self._channel.events.empty() or bool(self.finish_reason or self._error)

    async def arrival(self) -> None:
        channel, bell = self._channel, _Doorbell.here()
        if not self.has_arrived:
            bell.waiting[channel] = arrival = bell.loop.create_future()
            channel.wake_reader = bell.ring
            try:
                if not self.has_arrived:  # One may have come before there was anybody to wake.
                    await arrival
            finally:
                del bell.waiting[channel]
                channel.wake_reader = None

    async def __anext__(self) -> Token:
        await self.arrival()
        if token := self._receive():
            return token
        raise StopAsyncIteration

    def _receive(self) -> Token | None:
        if not (self.finish_reason or self._error):
            event = self._channel.events.get()
            if isinstance(event, Token):
                return event
            if isinstance(event, Error):
                self._error = event
            else:
                self.finish_reason = event
            self._owner = None
        if self._error:
            raise copy.copy(self._error)  # Its traceback would keep the readers' frames.
        return None
