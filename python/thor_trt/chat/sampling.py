"""What the host gives `SampleTokens` for an answer: its settings, random numbers and masks."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from numbers import Integral, Real
from typing import Any

import numpy as np

from thor_trt.errors import BadRequest

# Takes the answer's last token, or None at its start. Gives None if any token may follow, or else
# 32-bit words in which bit `id % 32` of word `id // 32` allows a token, as llguidance fills them.
TokenMask = Callable[[int | None], np.ndarray | None]

_UNIFORMS_AT_ONCE = 256
_LARGEST_FLOAT = float(np.finfo(np.float32).max)

_RANGES: dict[str, tuple[Callable[[Any], bool], str]] = {
    "temperature": (lambda x: x >= 0, "0 (always the likeliest token) or more"),
    "top_k": (lambda x: x >= 0 and isinstance(x, Integral), "a positive integer, or 0 for all"),
    "top_p": (lambda x: 0 < x <= 1, "more than 0, up to 1"),
    "min_p": (lambda x: 0 <= x <= 1, "0 to 1"),
    "repetition_penalty": (lambda x: 0.01 <= x <= 100, "0.01 to 100; 1 is none"),
    "presence_penalty": (lambda x: -100 <= x <= 100, "-100 to 100; 0 is none"),
    "frequency_penalty": (lambda x: -100 <= x <= 100, "-100 to 100; 0 is none"),
}


@dataclass(frozen=True)
class Sampling:
    """The defaults are those of transformers for a checkpoint with no generation config."""

    temperature: float = 0.0
    top_k: int = 50
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0  # A divisor, for the tokens of the prompt and the answer.
    presence_penalty: float = 0.0  # Subtracted once, for the tokens of the answer.
    frequency_penalty: float = 0.0  # Subtracted for each time that the answer has the token.

    def __post_init__(self) -> None:
        for name, (allowed, advice) in _RANGES.items():
            value: Any = getattr(self, name)
            is_number = isinstance(value, Real) and not isinstance(value, bool)
            if not (is_number and allowed(value) and math.isfinite(value)):
                raise BadRequest(f"{name} is {value!r}; give {advice}.")

    def updated(self, values: Mapping[str, Any]) -> Sampling:
        """With those of `values` that are its own and are not None."""
        given = {field.name: values.get(field.name) for field in fields(self)}
        return replace(self, **{name: x for name, x in given.items() if x is not None})


def check_seed(seed: int | None) -> None:
    if seed is not None and (not isinstance(seed, Integral) or seed < 0):
        raise BadRequest(f"seed is {seed!r}; give an integer, 0 or more.")


class DraftMask(ABC):
    """A TokenMask that can also look past drafts. Beside any other, a step has no drafts."""

    @abstractmethod
    def ahead(self, taken: Sequence[int], drafts: Sequence[int]) -> Iterable[np.ndarray]:
        """Moves past `taken`, and gives the masks from there, before and after each draft.

        They may end with a mask that refuses its draft. An error that comes after some of them
        ends the answer only if it gets that far.
        """

    def __call__(self, last: int | None) -> np.ndarray:
        return next(iter(self.ahead(() if last is None else [last], ())))


class Sampler:
    """An answer's nth token always gets its seed's nth number, in any batch and with any drafts."""

    def __init__(self, sampling: Sampling, seed: int | None, mask: TokenMask | None = None) -> None:
        check_seed(seed)
        self.settings = [min(x, _LARGEST_FLOAT) for x in vars(sampling).values()]  # The op's order.
        self.mask, self.takes_drafts = mask, mask is None or isinstance(mask, DraftMask)
        self.failure: BadRequest | None = None
        self._random = np.random.default_rng(seed)
        self._uniforms: list[float] = []
        self._taken: Sequence[int] = ()  # The tokens of the last step.

    def uniforms(self, count: int) -> list[float]:
        """For the next tokens."""
        if len(self._uniforms) < count:
            self._uniforms += self._random.random(_UNIFORMS_AT_ONCE).tolist()
        return self._uniforms[:count]

    def fill_masks(self, rows: np.ndarray, drafts: Sequence[int]) -> None:
        """Call it once a step. `rows` allow every token, and keep doing so if there is no mask."""
        filled, self.failure = 0, None
        try:
            for row, words in zip(rows, self._masks(drafts), strict=False):
                if words is not None:  # A model may have more ids than its tokenizer, or fewer.
                    words = words.view(np.int32)[: len(row)]
                    row[: len(words)], row[len(words) :] = words, 0
                filled += 1
        except Exception as error:  # It is the caller's code, and ends only its own answer.
            rows[filled:], self.failure = 0, BadRequest(f"the token mask failed: {error}")

    def advance(self, tokens: Sequence[int]) -> None:
        del self._uniforms[: len(tokens)]
        self._taken = tokens

    def _masks(self, drafts: Sequence[int]) -> Iterable[np.ndarray | None]:
        if isinstance(self.mask, DraftMask):
            return self.mask.ahead(self._taken, drafts)
        return [self.mask(self._taken[-1] if self._taken else None)] if self.mask else []
