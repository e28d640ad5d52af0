"""Choose a batch's next tokens, from each step's few best logits wherever those decide it."""

from __future__ import annotations

import bisect
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from numbers import Integral, Real
from typing import Any

import numpy as np

from thor_trt.errors import BadRequest, Error, MachineFault

# Takes the answer's last token, or None at its start. Gives None if any token may follow, or else
# 32-bit words in which bit `id % 32` of word `id // 32` allows a token, as llguidance fills them.
TokenMask = Callable[[int | None], np.ndarray | None]

_FEW_ROWS = 8  # Up to here plain Python is quicker than NumPy, whose code goes cold during a step.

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


class Sampler:
    """One answer's settings, random numbers and penalties."""

    def __init__(
        self,
        sampling: Sampling,
        prompt: Sequence[int],
        vocabulary: int,
        seed: int | None,
        mask: TokenMask | None = None,
    ) -> None:
        check_seed(seed)
        self.random, self.mask, self.vocabulary = np.random.default_rng(seed), mask, vocabulary
        if sampling.temperature == 0:  # A nucleus of nothing keeps one token, even in a tie.
            self.kept, self.settings = 1, (1.0, 0.0, 0.0)
        else:
            self.kept = min(sampling.top_k or vocabulary, vocabulary)
            self.settings = sampling.temperature, sampling.top_p, sampling.min_p
        self.penalties = (
            sampling.repetition_penalty,
            sampling.presence_penalty,
            sampling.frequency_penalty,
        )
        strengths = sampling.repetition_penalty - 1, *self.penalties[1:]
        self.penalises, self.rewards = any(strengths), min(strengths) < 0
        # How often the answer has each token. Those of the prompt alone have 0.
        self.counts = dict.fromkeys(prompt if sampling.repetition_penalty != 1 else (), 0)
        self.last: int | None = None


def _penalised(samplers: Sequence[Sampler], ids: np.ndarray, logits: np.ndarray) -> np.ndarray:
    """`ids` and `logits` have a row for each sampler."""
    rows = zip(samplers, ids.tolist(), strict=True)
    found = itertools.chain(*(map(x.counts.get, row, itertools.repeat(-1)) for x, row in rows))
    counts = np.fromiter(found, np.intp, ids.size).reshape(ids.shape)
    repetition, presence, frequency = np.array([x.penalties for x in samplers]).T[..., None]
    divisors = np.where(counts < 0, 1, repetition)
    logits = np.where(logits > 0, logits / divisors, logits * divisors)
    return logits - (presence + frequency * counts) * (counts > 0)


class Draw:
    """One token for each of `samplers`. What needs no logits is done first, as the device works.

    A seed gives the same token from the candidates as from all the logits, and in any batch.
    """

    def __init__(self, samplers: Sequence[Sampler]) -> None:
        self._samplers, self._rows = samplers, np.arange(len(samplers))
        self._uniforms = [x.random.random() for x in samplers]
        settings = np.column_stack(([x.settings for x in samplers], self._uniforms))
        self._settings = settings.T[..., None]
        self._last_kept = np.array([x.kept - 1 for x in samplers])
        self._masks: dict[int, np.ndarray] = {}
        self._failures: dict[int, Error] = {}
        for row, sampler in enumerate(samplers):
            try:
                if sampler.mask and (words := sampler.mask(sampler.last)) is not None:
                    self._masks[row] = _allowed(words, sampler.vocabulary)
            except Exception as error:  # It is the caller's code, and ends only its own answer.
                self._failures[row] = BadRequest(f"the token mask failed: {error}")
        self._penalises = any(x.penalises for x in samplers)
        self._is_small = len(samplers) <= _FEW_ROWS and not (self._penalises or self._masks)

    def choose(
        self, ids: np.ndarray, logits: np.ndarray, all_logits: Callable[[int], np.ndarray]
    ) -> list[int | Error]:
        """`ids` and `logits` are each row's likeliest few, best first. A failure is an Error."""
        tokens: Any  # A list, with None for a row that is still undecided.
        if self._is_small:
            rows = ids.tolist(), logits.tolist()
            tokens = list(map(_draw_one, self._samplers, self._uniforms, *rows))
        else:
            tokens = self._from_candidates(ids, logits)
        for row, sampler in enumerate(self._samplers):
            if row in self._failures or tokens[row] is None:
                tokens[row] = self._failures.get(row) or self._from_all(row, all_logits(row))
            if isinstance(token := tokens[row], int):
                sampler.last = token
                if sampler.penalises:
                    sampler.counts[token] = sampler.counts.get(token, 0) + 1
        return list(tokens)

    @np.errstate(all="ignore")
    def _from_candidates(self, ids: np.ndarray, logits: np.ndarray) -> list[int | None]:
        """None where the candidates do not decide it, or are not finite."""
        scores, rows = logits.astype(np.float64), self._rows
        usable = np.isfinite(scores.sum(1))
        if self._penalises or self._masks:
            ids, scores = self._adjusted(ids, scores)
            usable &= [not x.rewards for x in self._samplers]
        # All that tie with the last are kept, as transformers does.
        least = scores[rows, np.minimum(self._last_kept, ids.shape[1] - 1)]
        usable &= least > logits[:, -1]  # No other token has more than the last candidate.
        kept = scores >= least[:, None]
        width = max(1, np.count_nonzero(kept.any(0)))
        order = ids[:, :width].argsort(1)
        scores = np.where(kept, scores, -np.inf)[rows[:, None], order]
        tokens = ids[rows, order[rows, _draw(scores, *self._settings)]].tolist()
        return [x if decided else None for x, decided in zip(tokens, usable.tolist(), strict=True)]

    def _adjusted(self, ids: np.ndarray, scores: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """After the penalties and the masks, and best first again."""
        if self._penalises:
            scores = _penalised(self._samplers, ids, scores)
        for row, allowed in self._masks.items():
            scores[row, ~allowed[ids[row]]] = -np.inf
        order = self._rows[:, None], (-scores).argsort(1)
        return ids[order], scores[order]

    @np.errstate(all="ignore")
    def _from_all(self, row: int, logits: np.ndarray) -> int | Error:
        if not math.isfinite(logits.max()):
            return MachineFault("the logits are not finite. Check the bundle with `export verify`.")
        sampler, ids, scores = (
            self._samplers[row],
            np.arange(len(logits)),
            logits.astype(np.float64),
        )
        if sampler.counts:
            seen = np.array([list(sampler.counts)])
            scores[seen] = _penalised([sampler], seen, scores[seen])
        if row in self._masks:
            ids = np.flatnonzero(self._masks[row] & (scores > -np.inf))
            if not len(ids):
                return BadRequest("the token mask allows no token.")
            scores = scores[ids]
        if sampler.kept < len(ids):
            kept = scores >= np.partition(scores, -sampler.kept)[-sampler.kept]
            ids, scores = ids[kept], scores[kept]
        return int(ids[_draw(scores[None], *self._settings[:, row : row + 1])[0]])


def _allowed(words: np.ndarray, vocabulary: int) -> np.ndarray:
    """Ids past the mask's end are refused: a model may have more than its tokenizer."""
    return np.unpackbits(words.view(np.uint8), count=vocabulary, bitorder="little").view(bool)


def _draw_one(sampler: Sampler, uniform: float, ids: list[int], logits: list[float]) -> int | None:
    """`Draw._from_candidates`, for one row with no penalty or mask."""
    count, top = min(sampler.kept, len(ids)), logits[0]
    if not (logits[count - 1] > logits[-1] and math.isfinite(sum(logits))):
        return None
    while logits[count] == logits[count - 1]:
        count += 1
    temperature, top_p, min_p = sampler.settings
    pairs = zip(logits[:count], ids, strict=False)
    falling = sorted([(-math.exp((logit - top) / temperature), id_) for logit, id_ in pairs])
    if top_p < 1:
        sums = list(itertools.accumulate([-weight for weight, _ in falling]))
        del falling[bisect.bisect_left(sums, top_p * sums[-1]) + 1 :]
    kept = sorted([(id_, -weight) for weight, id_ in falling if -weight >= min_p])
    sums = list(itertools.accumulate([weight for _, weight in kept]))
    return kept[bisect.bisect_right(sums, uniform * sums[-1])][0]


def _draw(
    scores: np.ndarray,
    temperature: np.ndarray,
    top_p: np.ndarray,
    min_p: np.ndarray,
    uniform: np.ndarray,
) -> np.ndarray:
    """A column of each row, whose scores are in the order of their ids. The rest are [rows, 1]."""
    weights = np.exp((scores - scores.max(1, keepdims=True)) / temperature)
    kept = weights >= min_p
    if top_p.min() < 1:
        kept &= _nucleus(weights, top_p) | (top_p == 1)
    sums = (weights * kept).cumsum(1)
    return (sums > uniform * sums[:, -1:]).argmax(1)


def _nucleus(weights: np.ndarray, share: np.ndarray) -> np.ndarray:
    """The fewest of each row that hold `share` of its sum. A tie goes to the earlier."""
    falling = np.sort(weights, 1)[:, ::-1]
    sums = falling.cumsum(1)
    last = (sums >= share * sums[:, -1:]).argmax(1)
    least = falling[np.arange(len(last)), last][:, None]
    above, tied = weights > least, weights == least
    return above | tied & (tied.cumsum(1) <= (last + 1 - above.sum(1))[:, None])
