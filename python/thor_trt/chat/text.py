"""Messages to tokens and tokens to text, with the checkpoint's own template and tokenizer."""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jinja2
from tokenizers import Tokenizer

from thor_trt.bundle import TEMPLATE_NAME, TOKENIZER_NAME
from thor_trt.chat.template import compile_template
from thor_trt.errors import Error
from thor_trt.limits import MAX_CHARACTERS_PER_TOKEN, MAX_CONTEXT, MAX_TEXT_FILE_BYTES, read_limited

# Templates render an answer anew once it is history: Qwen's drop its thinking. These show where.
_LATER_TURNS = ({"role": "assistant", "content": "Yes."}, {"role": "user", "content": "Why?"})
_OWN_VARIABLES = ("messages", "add_generation_prompt")


class Prompt(NamedTuple):
    tokens: list[int]
    settled: int  # How many of them the prompt of the next turn will begin with.


class ChatText:
    def __init__(self, folder: Path, max_context: int = MAX_CONTEXT) -> None:
        self._max_context = max_context
        for name in (TOKENIZER_NAME, TEMPLATE_NAME):
            if not (folder / name).is_file():
                raise Error(
                    f"{folder} has no {name}, so it cannot chat. Export an instruction-tuned "
                    "checkpoint that has its tokenizer."
                )
        try:
            tokenizer = read_limited(folder / TOKENIZER_NAME, MAX_TEXT_FILE_BYTES)
            self._tokenizer = Tokenizer.from_buffer(tokenizer)
            source = read_limited(folder / TEMPLATE_NAME, MAX_TEXT_FILE_BYTES).decode()
            self._template, self._variables = compile_template(source)
        except (OSError, ValueError, jinja2.TemplateError) as error:
            raise Error(
                f"the tokenizer or chat template in {folder} is damaged: {error}. Export it again."
            ) from None
        self._tokenizer.no_padding()
        self._tokenizer.no_truncation()

    def prompt(
        self, messages: Sequence[Mapping[str, Any]], variables: Mapping[str, Any] | None = None
    ) -> Prompt:
        listed = isinstance(messages, list | tuple) and messages
        if not listed or not all(isinstance(x, Mapping) and _is_turn(x) for x in messages):
            raise Error('messages must be a list such as [{"role": "user", "content": "Hello"}].')
        if not isinstance(variables, Mapping | None):
            raise Error('template_variables must be a dict such as {"enable_thinking": False}.')
        if taken := [name for name in variables or () if name in _OWN_VARIABLES]:
            raise Error(f"chat sets the template's {taken[0]} itself. Leave it out.")
        if unused := [name for name in variables or () if name not in self._variables]:
            raise Error(f"this model's chat template does not use {unused[0]}. Leave it out.")
        render = functools.partial(self._template.render, variables or {})
        try:
            text = render(messages=messages, add_generation_prompt=True)
            text.encode()  # Names a lone surrogate, which the tokenizer would only refuse.
        except Exception as error:  # It is the checkpoint's code, so it may raise anything.
            raise Error(f"the chat template does not accept these messages: {error}") from None
        if len(text) > MAX_CHARACTERS_PER_TOKEN * self._max_context:  # Tokenising would take long.
            raise Error(
                f"the context is full: it holds {self._max_context} tokens, and this has "
                f"{len(text)} characters. Shorten the conversation, or give a larger maximum "
                "context."
            )
        versions = [text]
        for added in ((), _LATER_TURNS):
            with contextlib.suppress(Exception):  # Then the snapshot is only less well placed.
                versions.append(render(messages=[*messages, *added], add_generation_prompt=False))
        unchanged = len(os.path.commonprefix(versions))  # noqa: RUF071  They are not paths.
        encoding = self._tokenizer.encode(text, add_special_tokens=False)
        if not encoding.ids:
            raise Error("the chat template makes no text of these messages.")
        return Prompt(encoding.ids, sum(end <= unchanged for _, end in encoding.offsets))

    def pieces(self, tokens: Iterable[int]) -> Iterator[str]:
        """A token that ends inside a character waits for the rest of it."""
        waiting: list[int] = []
        for token in tokens:
            waiting.append(token)
            text = self._tokenizer.decode(waiting)
            if text and not text.endswith("\N{REPLACEMENT CHARACTER}"):
                waiting = []
                yield text
        if text := self._tokenizer.decode(waiting):
            yield text


def _is_turn(message: Mapping[str, Any]) -> bool:
    has_content = isinstance(message.get("content"), str) or "tool_calls" in message
    return isinstance(message.get("role"), str) and has_content
