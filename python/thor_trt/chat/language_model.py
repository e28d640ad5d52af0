"""Logits and text from a Qwen bundle, on any backend."""

from __future__ import annotations

import contextlib
import logging
import os
import threading
import time
import weakref
from collections.abc import Iterator, Mapping, Sequence, Sized
from numbers import Integral
from pathlib import Path
from typing import Any, Self

import numpy as np

from thor_trt.chat.answer import Answer
from thor_trt.chat.conversation import Conversation
from thor_trt.chat.decoder import Decoder
from thor_trt.chat.sampling import Sampler, Sampling
from thor_trt.chat.text import ChatText, Prompt
from thor_trt.errors import Error
from thor_trt.models.qwen import MODEL, PART, cache_capacity, check_max_new_tokens
from thor_trt.runtime.loading import open_backend

logger = logging.getLogger(__name__)

_WARM_UP_STEPS = 4  # Until the CUDA graphs are captured, so that the first answer is as quick.
_CLOSED = "this model is closed. Open the bundle again with thor_trt.LanguageModel."


class LanguageModel:
    """The bundle in `folder`, with room for `max_context` tokens: by default 32768 or the engine's.

    `backend` is "tensorrt", "cuda", "reference" (any CPU) or "auto", which prints its choice.
    The model has one state, so a call ends any answer that is still being streamed, in any
    thread: that answer raises Error. `close`, or the end of a `with` block, frees the memory.
    """

    def __init__(
        self,
        folder: str | os.PathLike[str],
        backend: str = "auto",
        *,
        max_context: int | None = None,
    ) -> None:
        manifest, opened = open_backend(folder, backend, MODEL)
        opened.close_with(self)
        self.backend = opened.name
        self._opened, self._config = opened, manifest["config"]
        self._sampling = Sampling().updated(self._config["sampling"])
        capacity = cache_capacity(max_context, self._config["max_positions"])
        graph = opened.open(PART)
        self.max_context = capacity if max_context else graph.largest("capacity") or capacity
        self._decoder = Decoder(graph, self.max_context)
        self._conversation = Conversation(self._decoder)
        self._vocabulary = self._decoder.vocabulary
        self._lock, self._closed = threading.Lock(), False
        self._owner: object = None  # Stands for the call whose tokens the state holds.
        self._text: ChatText | str  # Or why it cannot chat, which does not hinder `logits`.
        try:  # Now, since a later export may replace the files.
            self._text = ChatText(Path(folder).resolve(), self.max_context)
        except Error as error:
            self._text = str(error)
        for _ in range(_WARM_UP_STEPS if self.backend != "reference" else 0):
            _held = self._decoder.predict([0])  # As in chat, so that the buffers alternate alike.

    def close(self) -> None:
        """Frees the weights and the state. It waits for a step that another thread has begun."""
        with self._lock:
            if not self._closed:
                self._closed, self._text = True, _CLOSED
                del self._decoder, self._conversation  # First, so that the backend returns theirs.
                self._opened.close_all()
                del self._opened

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def logits(self, token_ids: Any) -> np.ndarray:
        """FP32 [T, vocabulary] for T token ids, from an empty state."""
        tokens = self._checked(token_ids)
        with self._state():
            self._owner = None
            self._conversation.forget()
            return self._decoder.all_logits(tokens)

    def chat(
        self,
        messages: Sequence[Mapping[str, Any]],
        *,
        max_new_tokens: int | None = None,
        temperature: float | None = None,
        top_k: int | None = None,
        top_p: float | None = None,
        min_p: float | None = None,
        repetition_penalty: float | None = None,
        presence_penalty: float | None = None,
        frequency_penalty: float | None = None,
        seed: int | None = None,
        template_variables: Mapping[str, Any] | None = None,
    ) -> Answer:
        """The answer to the conversation `messages`, as an iterator over pieces of text.

        Settings that are left out are the checkpoint's. What `messages` shares with the last call
        is not processed again. `template_variables` may hold `enable_thinking` or `tools`.
        """
        sampling = self._sampling.updated(locals())
        if temperature is None and sampling.temperature == 0 and (top_k or top_p or min_p):
            logger.warning(
                "top_k, top_p and min_p have no effect, since this checkpoint always takes the "
                "likeliest token. Give a temperature above 0."
            )
        limit = self._config["max_new_tokens"] if max_new_tokens is None else max_new_tokens
        check_max_new_tokens(limit)
        if isinstance(text := self._text, str):
            raise Error(text)
        prompt = text.prompt(messages, template_variables)
        sampler = Sampler(sampling, self._checked(prompt.tokens), self._vocabulary, seed)
        answer = Answer(len(prompt.tokens))
        # Weakly, or an unfinished answer would be a cycle that keeps the model's memory.
        answer._pieces = text.pieces(self._generate(weakref.proxy(answer), prompt, sampler, limit))
        return answer

    @contextlib.contextmanager
    def _state(self, owner: object = None) -> Iterator[None]:
        """Held for one step and never across a yield, so an abandoned answer blocks nobody."""
        with self._lock:
            if self._closed:
                raise Error(_CLOSED)
            if owner is not None and owner is not self._owner:
                raise Error("a later call replaced this answer's state. Finish one answer first.")
            yield

    def _generate(
        self, answer: Answer, prompt: Prompt, sampler: Sampler, limit: int
    ) -> Iterator[int]:
        with self._state():
            self._owner = owner = object()
            start = time.perf_counter()
            answer.reused_tokens = self._conversation.resume(prompt.tokens)
            token = sampler(self._conversation.prefill(prompt.tokens, prompt.settled))
        first = time.perf_counter()
        answer.prefill_seconds = first - start
        while token not in self._config["stop_tokens"]:
            answer.tokens.append(token)
            needed = answer.prompt_tokens + len(answer.tokens)
            goes_on = len(answer.tokens) < limit
            if goes_on and needed <= self.max_context:
                # The device works on the next token while this one becomes text and is shown.
                with self._state(owner):
                    prediction = self._conversation.feed([token])
            yield token
            if not goes_on:
                return
            with self._state(owner):
                self._check_room(needed)
                token = sampler(prediction)
            answer.decode_seconds = time.perf_counter() - first
        answer.complete = True

    def _checked(self, token_ids: Any) -> list[int]:
        if isinstance(token_ids, Sized) and getattr(token_ids, "ndim", 1) > 0:
            self._check_room(len(token_ids))  # First, since the rest looks at every token.
        tokens = token_ids.tolist() if hasattr(token_ids, "tolist") else token_ids
        integers = isinstance(tokens, Sequence) and all(isinstance(x, Integral) for x in tokens)
        if not integers or not tokens:
            raise Error("token_ids must be a list or a 1-D array of at least one integer.")
        vocabulary = self._vocabulary
        if outside := [token for token in tokens if not 0 <= token < vocabulary]:
            raise Error(f"there is no token {outside[0]}; ids run from 0 to {vocabulary - 1}.")
        return list(map(int, tokens))

    def _check_room(self, tokens: int) -> None:
        if tokens > self.max_context:
            raise Error(
                f"the context is full: it holds {self.max_context} tokens, and this needs "
                f"{tokens}. Shorten the conversation, or give a larger maximum context (this "
                f"model takes up to {self._config['max_positions']})."
            )
