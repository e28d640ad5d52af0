"""Keeps what users write from becoming a marker: a token, such as `<|im_end|>`, that shapes a chat.

The markers that are meant as such, above all the template's own, get a random tag before rendering.
Any other that the rendered text spells is encoded as ordinary text, however it came together.
"""

from __future__ import annotations

import re
import secrets
from collections import Counter
from collections.abc import Collection, Iterable
from itertools import accumulate, groupby
from typing import NamedTuple

from tokenizers import Encoding, Tokenizer

_BRACKETED = re.compile(r"<.+>|\[.+\]")


class Token(NamedTuple):
    id: int
    start: int  # In characters of the text without its tags.
    end: int
    is_stray: bool = False  # A marker without a tag.


class Markers:
    """The special tokens, and the bracketed added tokens that one of `templates` names.

    Other added tokens are a fine-tune's new words, which users' text must still produce.
    """

    def __init__(self, tokenizer: Tokenizer, templates: Collection[str]) -> None:
        self._tokenizer = tokenizer
        self._added = tokenizer.get_added_tokens_decoder()
        special = {x.content for x in self._added.values() if x.special}
        named = {
            x.content
            for x in self._added.values()
            if _BRACKETED.fullmatch(x.content) and any(x.content in text for text in templates)
        }
        self._ids = {
            x.content: id_ for id_, x in self._added.items() if x.content in special | named
        }
        self._any, self._visible = _pattern(self._ids), _pattern(named - special)
        self._tag = str(10**30 + secrets.randbelow(10**30))  # Jinja's filters leave digits alone.
        self._plain = Tokenizer(tokenizer.model)  # It knows no added tokens.
        self._plain.normalizer = tokenizer.normalizer
        self._plain.pre_tokenizer = tokenizer.pre_tokenizer

    def tag(self, text: str) -> str:
        return self._any.sub(lambda found: self._tag + found[0], text)

    def tag_answer(self, text: str) -> str:
        """Only the markers that decoding shows, such as `</think>`, which the model wrote."""
        return self._visible.sub(lambda found: self._tag + found[0], text)

    def untag(self, text: str) -> str:
        return text.replace(self._tag, "")

    def encode(self, tagged: str) -> list[Token]:
        """As transformers does, so stray markers are still tokens."""
        pieces, markers = tagged.split(self._tag), set(self._ids.values())
        tags = set(accumulate(map(len, pieces[:-1])))
        encoding = encoded(self._tokenizer, "".join(pieces))
        return [
            Token(id_, start, end, id_ in markers and tags.isdisjoint(range(start, end)))
            for id_, (start, end) in zip(encoding.ids, encoding.offsets, strict=True)
        ]

    def count_strays(self, tagged: str) -> Counter[int]:
        return Counter(token.id for token in self.encode(tagged) if token.is_stray)

    def spell_out(self, text: str, tokens: list[Token]) -> list[Token]:
        """Encodes again, as ordinary text, each run between added tokens that has a stray."""
        result: list[Token] = []
        for _, group in groupby(tokens, lambda x: x.id in self._added and not x.is_stray):
            run = list(group)
            if any(token.is_stray for token in run):
                at = result[-1].end if result else 0
                plain = encoded(self._plain, text[at : run[-1].end])
                spans = zip(plain.ids, plain.offsets, strict=True)
                run = [Token(id_, at + start, at + end) for id_, (start, end) in spans]
            result += run
        return result


def encoded(tokenizer: Tokenizer, text: str) -> Encoding:
    """`Tokenizer.encode` keeps the GIL, so a long prompt would stop every running answer."""
    return tokenizer.encode_batch([text], add_special_tokens=False)[0]


def _pattern(markers: Iterable[str]) -> re.Pattern[str]:
    """The longest wins, as in the tokenizer."""
    return re.compile("|".join(map(re.escape, sorted(markers, key=len, reverse=True))) or "(?!)")
