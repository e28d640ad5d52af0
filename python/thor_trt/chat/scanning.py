"""Finding strings in text that arrives in pieces, with the same result wherever it is split."""

from __future__ import annotations

import re


class Needles:
    def __init__(self, *needles: str) -> None:
        self._needles = needles
        self._initials = frozenset(x[0] for x in needles)
        self._longest = max(map(len, needles), default=0)
        self._any = re.compile("|".join(map(re.escape, needles)))

    def split(self, text: str, final: bool = False) -> tuple[str, str, str]:
        """As `str.partition`, at the needle that ends first.

        Without one, the last part is the end of `text` that more text could make a needle of.
        """
        if self._initials.isdisjoint(text):
            return text, "", ""
        if first := self._any.search(text):  # Another may start later and end sooner.
            places = ((text.find(x, *first.span()), len(x)) for x in self._needles)
            end, start = min((at + size, at) for at, size in places if at >= 0)
            return text[:start], text[start:end], text[end:]
        for at in () if final else range(max(0, len(text) - self._longest + 1), len(text)):
            if text[at] in self._initials and any(x.startswith(text[at:]) for x in self._needles):
                return text[:at], "", text[at:]
        return text, "", ""
