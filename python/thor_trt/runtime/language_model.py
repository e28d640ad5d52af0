"""Logits and text from a Qwen bundle. torch is imported only once a model is opened."""

from __future__ import annotations

import functools
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from thor_trt.errors import Error
from thor_trt.runtime.context import MODEL, PART, cache_capacity
from thor_trt.runtime.loading import open_bundle

if TYPE_CHECKING:
    import numpy as np

    from thor_trt.runtime.chat_text import ChatText


class LanguageModel:
    """The bundle in `folder`, with room for `max_context` tokens (by default 32768).

    `backend` is "cuda", "reference" (PyTorch on the CPU) or "auto", which prints its choice.
    The model has one state, so a call ends any answer that is still being streamed.
    """

    def __init__(
        self,
        folder: str | os.PathLike[str],
        backend: str = "auto",
        *,
        max_context: int | None = None,
    ) -> None:
        manifest, self.backend = open_bundle(folder, backend, MODEL)
        self._capacity = cache_capacity(max_context, manifest["config"]["max_positions"])
        self._stop_tokens: list[int] = manifest["config"]["stop_tokens"]
        self._folder = Path(folder).resolve()
        self._calls = 0

        from thor_trt.runtime.decoder import Decoder
        from thor_trt.runtime.torch_backends import read_model, read_weights

        path = self._folder / manifest["parts"][PART]["onnx"]
        model = read_model(path)
        weights = read_weights(model, path, "cuda" if self.backend == "cuda" else "cpu")
        self._decoder = Decoder(model, weights, self.backend, self._capacity)

    def logits(self, token_ids: Any) -> np.ndarray:
        """FP32 [T, vocabulary] for T token ids, from an empty state."""
        tokens = self._checked(token_ids)
        self._calls += 1
        return self._decoder.all_logits(tokens).numpy()

    def chat(
        self,
        messages: Sequence[Mapping[str, Any]],
        *,
        max_new_tokens: int = 256,
        temperature: float,
    ) -> Iterator[str]:
        """The answer to `messages`, in pieces. `temperature` must be 0: the likeliest tokens."""
        if temperature != 0:
            raise Error(
                f"temperature is {temperature!r}, and this release does not sample. Give 0."
            )
        if type(max_new_tokens) is not int or max_new_tokens < 1:
            raise Error(f"max_new_tokens is {max_new_tokens!r}; give a positive integer.")
        prompt = self._checked(self._text.prompt(messages))
        return self._text.pieces(self._answer(prompt, max_new_tokens))

    @functools.cached_property
    def _text(self) -> ChatText:
        from thor_trt.runtime.chat_text import ChatText

        return ChatText(self._folder)

    def _answer(self, prompt: list[int], limit: int) -> Iterator[int]:
        self._calls += 1
        call, tokens = self._calls, self._decoder.greedy(prompt)
        for count in range(limit):
            if call != self._calls:
                raise Error("a later call replaced this answer's state. Finish one answer first.")
            self._check_room(len(prompt) + count)
            if (token := next(tokens)) in self._stop_tokens:
                return
            yield token

    def _checked(self, token_ids: Any) -> list[int]:
        tokens = token_ids.tolist() if hasattr(token_ids, "tolist") else token_ids
        integers = isinstance(tokens, Sequence) and all(hasattr(x, "__index__") for x in tokens)
        if not integers or not tokens:
            raise Error("token_ids must be a list or a 1-D array of at least one integer.")
        vocabulary = self._decoder.vocabulary
        if outside := [token for token in tokens if not 0 <= token < vocabulary]:
            raise Error(f"there is no token {outside[0]}; ids run from 0 to {vocabulary - 1}.")
        self._check_room(len(tokens))
        return list(map(int, tokens))

    def _check_room(self, tokens: int) -> None:
        if tokens > self._capacity:
            raise Error(
                f"the context is full: it holds {self._capacity} tokens, and this needs {tokens}. "
                "Shorten the input, or give a larger max_context."
            )
