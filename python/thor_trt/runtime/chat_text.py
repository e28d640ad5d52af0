"""Messages to tokens and tokens to text, with the checkpoint's own template and tokenizer."""

from __future__ import annotations

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NoReturn

import jinja2
from jinja2.sandbox import ImmutableSandboxedEnvironment
from tokenizers import Tokenizer

from thor_trt.errors import Error
from thor_trt.runtime.context import TEMPLATE_FILE, TOKENIZER_FILE


class ChatText:
    def __init__(self, folder: Path) -> None:
        for name in (TOKENIZER_FILE, TEMPLATE_FILE):
            if not (folder / name).is_file():
                raise Error(
                    f"{folder} has no {name}, so it cannot chat. Export an instruction-tuned "
                    "checkpoint that has its tokenizer."
                )
        # The template is code from a checkpoint. These are the settings that it was written for.
        sandbox = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        sandbox.globals["raise_exception"] = _refuse
        sandbox.filters["tojson"] = _to_json
        try:
            self._tokenizer = Tokenizer.from_buffer((folder / TOKENIZER_FILE).read_bytes())
            self._template = sandbox.from_string((folder / TEMPLATE_FILE).read_text("utf-8"))
        except (OSError, ValueError, jinja2.TemplateError) as error:
            raise Error(
                f"the tokenizer or chat template in {folder} is damaged: {error}. Export it again."
            ) from None
        self._tokenizer.no_padding()
        self._tokenizer.no_truncation()

    def prompt(self, messages: Sequence[Mapping[str, Any]]) -> list[int]:
        listed = isinstance(messages, list | tuple) and messages
        if not listed or not all(isinstance(x, Mapping) and _is_turn(x) for x in messages):
            raise Error('messages must be a list such as [{"role": "user", "content": "Hello"}].')
        try:
            text = self._template.render(messages=messages, add_generation_prompt=True)
            return self._tokenizer.encode(text, add_special_tokens=False).ids
        except (jinja2.TemplateError, ArithmeticError, TypeError, ValueError) as error:
            raise Error(f"the chat template does not accept these messages: {error}") from None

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
    return isinstance(message.get("role"), str) and isinstance(message.get("content"), str)


def _refuse(reason: str) -> NoReturn:
    raise jinja2.TemplateError(reason)


def _to_json(value: Any, ensure_ascii: bool = False, **layout: Any) -> str:
    """Jinja's own filter escapes for HTML."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **layout)
