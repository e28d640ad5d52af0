"""Choose an answer's tokens, from each step's few best logits wherever those decide it."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from numbers import Integral, Real
from typing import Any, Protocol

import numpy as np

from thor_trt.errors import Error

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
                raise Error(f"{name} is {value!r}; give {advice}.")

    def updated(self, values: Mapping[str, Any]) -> Sampling:
        """With those of `values` that are its own and are not None."""
        given = {field.name: values.get(field.name) for field in fields(self)}
        return replace(self, **{name: x for name, x in given.items() if x is not None})


class Prediction(Protocol):
    """The scores of the next token, still on the device."""

    def candidates(self) -> tuple[np.ndarray, np.ndarray]:
        """The ids and the logits of the likeliest few, best first."""

    def logits(self) -> np.ndarray: ...


def check_seed(seed: int | None) -> None:
    if seed is not None and (not isinstance(seed, Integral) or seed < 0):
        raise Error(f"seed is {seed!r}; give an integer, 0 or more.")


class Sampler:
    """For one answer. A seed gives the same token from the candidates as from all the logits."""

    def __init__(
        self, sampling: Sampling, prompt: Sequence[int], vocabulary: int, seed: int | None
    ) -> None:
        check_seed(seed)
        self._sampling, self._random = sampling, np.random.default_rng(seed)
        self._kept = 1 if sampling.temperature == 0 else sampling.top_k or vocabulary
        strengths = (
            sampling.repetition_penalty - 1,
            sampling.presence_penalty,
            sampling.frequency_penalty,
        )
        self._penalises, self._rewards = any(strengths), min(strengths) < 0
        self._divisors, self._subtracted = np.ones(vocabulary), np.zeros(vocabulary)
        self._divisors[list(prompt)] = sampling.repetition_penalty
        self._answered: set[int] = set()

    def __call__(self, prediction: Prediction) -> int:
        ids, logits = prediction.candidates()
        ids_kept, scores = self._top_k(ids, logits)
        # No other token has more than the last candidate, unless a penalty is a reward.
        if self._rewards or not scores.min() > logits[-1]:
            logits = prediction.logits()
            ids_kept, scores = self._top_k(np.arange(len(logits)), logits)
        order = ids_kept.argsort(kind="stable")
        token = int(ids_kept[order[self._draw(scores[order])]])
        self._remember(token)
        return token

    def _top_k(self, ids: np.ndarray, logits: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """After the penalties. All that tie with the last are kept, as transformers does."""
        if not math.isfinite(logits.max()):
            raise Error("the logits are not finite. Check the bundle with `export verify`.")
        scores = logits.astype(np.float64)
        if self._penalises:
            divisors = self._divisors[ids]
            scores = np.where(scores > 0, scores / divisors, scores * divisors)
            scores -= self._subtracted[ids]
        if self._kept >= len(ids):
            return ids, scores
        kept = scores >= np.partition(scores, -self._kept)[-self._kept]
        return ids[kept], scores[kept]

    def _draw(self, scores: np.ndarray) -> int:
        sampling = self._sampling
        if sampling.temperature == 0:
            return 0
        with np.errstate(over="ignore"):
            weights = np.exp((scores - scores.max()) / sampling.temperature)
        if sampling.top_p < 1:
            _keep_nucleus(weights, sampling.top_p)
        weights[weights < sampling.min_p] = 0
        sums = weights.cumsum()
        return int(sums.searchsorted(self._random.random() * sums[-1], "right"))

    def _remember(self, token: int) -> None:
        sampling, is_new = self._sampling, token not in self._answered
        self._divisors[token] = sampling.repetition_penalty
        self._subtracted[token] += sampling.frequency_penalty + is_new * sampling.presence_penalty
        self._answered.add(token)


def _keep_nucleus(weights: np.ndarray, share: float) -> None:
    """Zeroes all but the fewest that hold `share` of the sum. A tie goes to the earlier."""
    falling = np.sort(weights)[::-1]
    sums = falling.cumsum()
    last = int(sums.searchsorted(share * sums[-1]))
    weights[weights < falling[last]] = 0
    if surplus := np.count_nonzero(falling[last + 1 :] == falling[last]):
        weights[np.flatnonzero(weights == falling[last])[-surplus:]] = 0
