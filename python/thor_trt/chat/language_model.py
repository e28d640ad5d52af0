"""Logits and text from a Qwen bundle, on any backend."""

from __future__ import annotations

import logging
import os
import weakref
from collections.abc import Collection, Mapping, Sequence, Sized
from numbers import Integral
from pathlib import Path
from typing import Any, Self

import numpy as np

from thor_trt.chat.answer import Answer, recorded
from thor_trt.chat.decoder import Decoder
from thor_trt.chat.generation import Generation, Request, Token, scored
from thor_trt.chat.pool_size import check_pool_options, choose_pool_size
from thor_trt.chat.sampling import Sampler, Sampling, TokenMask
from thor_trt.chat.scheduler import CLOSED, Counters, Scheduler, State
from thor_trt.chat.text import ChatText, Detokeniser, Messages, Prompt
from thor_trt.errors import BadRequest, ContextFull, Error
from thor_trt.models.qwen import CANDIDATES, MODEL, PART, cache_capacity
from thor_trt.runtime.loading import open_backend

logger = logging.getLogger(__name__)

_WARM_UP_STEPS = 3  # Until the CUDA graph is captured, so that the first answer is as quick.
_FINALISER_SECONDS = 30  # The collector may run in a thread that holds a lock of the backend's.


class LanguageModel:
    """The bundle in `folder`, with room for `max_context` tokens: by default 32768 or the engine's.

    `backend` is "tensorrt", "cuda", "reference" (any CPU) or "auto", which prints its choice.
    Up to `max_sequences` answers are made at once, for any threads, and up to `max_waiting` more
    wait their turn. `close`, or the end of a `with` block, frees the memory.
    """

    def __init__(
        self,
        folder: str | os.PathLike[str],
        backend: str = "auto",
        *,
        max_context: int | None = None,
        max_sequences: int | None = None,
        max_waiting: int | None = None,
        prefix_cache_gib: float | None = None,
    ) -> None:
        check_pool_options(max_sequences, prefix_cache_gib)
        manifest, opened = open_backend(folder, backend, MODEL)
        self.backend = opened.name
        self._config = manifest["config"]
        self._sampling = Sampling().updated(self._config["sampling"])
        capacity = cache_capacity(max_context, self._config["max_positions"])
        try:
            graph = opened.open(PART)
            self.max_context = capacity if max_context else graph.largest("capacity") or capacity
            self._text: ChatText | str  # Or why it cannot chat, which does not hinder `logits`.
            try:  # Now, since a later export may replace the files.
                self._text = ChatText(Path(folder).resolve(), self.max_context)
            except Error as error:
                self._text = str(error)
            size = choose_pool_size(graph, self.max_context, max_sequences, prefix_cache_gib)
            decoder = Decoder(graph, self.max_context, size.slots, size.snapshots)
            for _ in range(_WARM_UP_STEPS if self.backend != "reference" else 0):
                decoder.predict([0])
            opened.synchronize()
        except BaseException:
            opened.close_all()
            raise
        self.max_sequences = size.sequences
        self._vocabulary = decoder.vocabulary
        self._scheduler = Scheduler(decoder, size.sequences, max_waiting, opened.close_all)
        weakref.finalize(self, self._scheduler.close, _FINALISER_SECONDS)

    @property
    def state(self) -> State:
        """It is "ready", "closed", or "failed" after a fault of the GPU's."""
        return self._scheduler.state

    def counters(self) -> Counters:
        return self._scheduler.counters()

    def close(self) -> None:
        """Frees the weights and the states. Answers that have not ended raise Error."""
        self._scheduler.close()
        self._text = CLOSED

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def logits(self, token_ids: Any) -> np.ndarray:
        """FP32 [T, vocabulary] for T token ids, from an empty state."""
        tokens = self._checked(token_ids)
        logits = np.empty((len(tokens), self._vocabulary), np.float32)

        def keep(start: int, rows: np.ndarray) -> None:
            logits[start : start + len(rows)] = rows

        sampler = Sampler(self._sampling, (), self._vocabulary, 0)
        with self._scheduler.submit(Request(tokens, sampler, 0, on_prompt_logits=keep)) as reading:
            list(reading)
        return logits

    def log_probabilities(self, token_ids: Any) -> np.ndarray:
        """FP32 [T - 1]: of each token but the first, given those before it."""
        with self.submit(token_ids, max_new_tokens=0, prompt_logprobs=0) as reading:
            list(reading)
        return np.array([token.logprob for token in reading.prompt_logprobs], np.float32)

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

        Settings that are left out are the checkpoint's. What the prefix cache holds of `messages`
        is not processed again. `template_variables` may hold `enable_thinking` or `tools`.
        """
        sampling = self._sampling.updated(locals())
        if temperature is None and sampling.temperature == 0 and (top_k or top_p or min_p):
            logger.warning(
                "top_k, top_p and min_p have no effect, since this checkpoint always takes the "
                "likeliest token. Give a temperature above 0."
            )
        if max_new_tokens is not None:
            _check_count("max_new_tokens", max_new_tokens, 1)
        prompt = self.prompt(messages, template_variables)
        generation = self.submit(prompt, max_new_tokens=max_new_tokens, seed=seed, **vars(sampling))
        answer = Answer(len(prompt.tokens), generation)
        # Weakly, or an unfinished answer would be a cycle that keeps its slot and the model.
        answer._pieces = self._chat_text().pieces(recorded(weakref.proxy(answer), generation))
        return answer

    def prompt(
        self, messages: Messages, template_variables: Mapping[str, Any] | None = None
    ) -> Prompt:
        """The conversation's tokens, for `submit`."""
        return self._chat_text().prompt(messages, template_variables)

    def detokeniser(self) -> Detokeniser:
        """Turns one answer's tokens into text as they come."""
        return self._chat_text().detokeniser()

    def submit(
        self,
        prompt: Any,
        *,
        max_new_tokens: int | None = None,
        seed: int | None = None,
        stop_tokens: Collection[int] | None = None,
        mask: TokenMask | None = None,
        logprobs: int | None = None,
        prompt_logprobs: int | None = None,
        **sampling: float | None,
    ) -> Generation:
        """Queues token ids, or what the method `prompt` gave, and returns without waiting.

        `logprobs` and `prompt_logprobs` ask for each token's log-probability, and for that many of
        the likeliest tokens in its place. `sampling` has the settings that `chat` takes.
        """
        tokens = self._checked(prompt.tokens if isinstance(prompt, Prompt) else prompt)
        limit = self._config["max_new_tokens"] if max_new_tokens is None else max_new_tokens
        _check_count("max_new_tokens", limit, 0)
        for name, top in ("logprobs", logprobs), ("prompt_logprobs", prompt_logprobs):
            if top is not None and not (isinstance(top, Integral) and 0 <= top <= CANDIDATES):
                raise BadRequest(f"{name} is {top!r}; give 0 to {CANDIDATES}.")
        if unknown := sampling.keys() - vars(self._sampling).keys():
            raise BadRequest(f"there is no setting {min(unknown)}.")
        scores: list[Token] = []

        def score(start: int, rows: np.ndarray) -> None:
            following = zip(tokens[start + 1 : start + 1 + len(rows)], rows, strict=False)
            scores.extend(scored(token, row, prompt_logprobs or 0) for token, row in following)

        request = Request(
            tokens,
            Sampler(self._sampling.updated(sampling), tokens, self._vocabulary, seed, mask),
            limit,
            frozenset(self._config["stop_tokens"] if stop_tokens is None else stop_tokens),
            prompt.branches if isinstance(prompt, Prompt) else [len(tokens) - 1],
            logprobs,
            None if prompt_logprobs is None else score,
        )
        generation = self._scheduler.submit(request, self)
        generation.prompt_logprobs = scores
        return generation

    def _chat_text(self) -> ChatText:
        self._scheduler.require_ready()
        if isinstance(self._text, str):
            raise Error(self._text)
        return self._text

    def _checked(self, token_ids: Any) -> list[int]:
        tokens = token_ids.tolist() if hasattr(token_ids, "tolist") else token_ids
        if isinstance(tokens, Sized) and len(tokens) > self.max_context:
            raise ContextFull(
                f"the context is full: it holds {self.max_context} tokens, and this needs "
                f"{len(tokens)}. Shorten the conversation, or give a larger maximum context (this "
                f"model takes up to {self._config['max_positions']})."
            )
        kinds = set(map(type, tokens)) if isinstance(tokens, Sequence) else ()
        if not kinds or not all(issubclass(kind, Integral) for kind in kinds):
            raise BadRequest("token_ids must be a list or a 1-D array of at least one integer.")
        for token in min(tokens), max(tokens):
            if not 0 <= token < self._vocabulary:
                last = self._vocabulary - 1
                raise BadRequest(f"there is no token {token}; ids run from 0 to {last}.")
        return list(map(int, tokens))


def _check_count(name: str, value: int, least: int) -> None:
    if not isinstance(value, Integral) or value < least:
        raise BadRequest(f"{name} is {value!r}; give a positive integer.")
