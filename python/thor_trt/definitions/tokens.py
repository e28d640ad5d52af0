"""The definitions of `SampleTokens` and `DraftTokens`."""

from __future__ import annotations

import math
from collections.abc import Mapping

import torch
from torch import Tensor

from thor_trt.contracts import DraftTokens, SampleTokens
from thor_trt.contracts.tokens import LONGEST_MATCH, SHORTEST_MATCH, Status

_BELOW_ONE = 1 - 2**-24


def sample_tokens(
    op: SampleTokens, tensors: Mapping[str, Tensor], arithmetic: str | None
) -> list[Tensor]:
    logits, history = tensors["logits"], tensors["history"].clone()
    tokens = torch.zeros_like(tensors["input_ids"])
    counts, status = torch.zeros_like(tensors["lengths"]), torch.zeros_like(tensors["lengths"])
    names = "input_ids", "lengths", "positions", "slots", "prompt_lengths", "ends", "stops"
    rows = zip(*(tensors[name].tolist() for name in names), strict=True)
    for row, (ids, length, position, slot, prompt_length, end, stops) in enumerate(rows):
        if not _is_inside(history, slot, position):
            continue
        settings = tensors["settings"][row]
        for index in range(min(length, len(ids), history.shape[1] - 1 - position)):
            place, scores = position + index + 1, logits[row, index].float()
            best = float(scores.max())
            if not best < math.inf or (best == -math.inf and not op.has_mask):
                status[row] = Status.NOT_FINITE
                break
            scores = _penalised(scores, history[slot, :place], max(0, prompt_length), settings)
            if op.has_mask:
                scores = scores.where(
                    _allowed(tensors["masks"][row, index], len(scores)), -math.inf
                )
                if scores.max() == -math.inf:
                    status[row] = Status.NONE_ALLOWED
                    break
            token = _draw(scores, float(tensors["uniforms"][row, index]), *settings[:4].tolist())
            tokens[row, index] = history[slot, place] = token
            ended = token in stops or place + 1 >= end
            counts[row], status[row] = index + 1, Status.ENDED if ended else Status.GOES_ON
            if ended or [token] != ids[index + 1 : index + 2]:
                break
    return [tokens, counts, status, tensors["positions"] + counts, history]


def _is_inside(history: Tensor, slot: int, position: int) -> bool:
    return 0 <= slot < len(history) and 0 <= position < history.shape[1]


def _penalised(scores: Tensor, earlier: Tensor, prompt_length: int, settings: Tensor) -> Tensor:
    if settings[4:].tolist() == [1, 0, 0]:
        return scores

    def count(ids: Tensor) -> Tensor:
        return ids[(ids >= 0) & (ids < len(scores))].bincount(minlength=len(scores))

    repetition, presence, frequency = settings[4:]
    divided = torch.where(scores > 0, scores / repetition, scores * repetition)
    scores, times = divided.where(count(earlier) > 0, scores), count(earlier[prompt_length:])
    scores = (scores - (presence + frequency * times)).where(times > 0, scores)
    return scores.clamp(max=torch.finfo(scores.dtype).max)


def _allowed(words: Tensor, count: int) -> Tensor:
    return (words[:, None] >> torch.arange(32, device=words.device) & 1).flatten()[:count] > 0


def _draw(
    scores: Tensor, uniform: float, temperature: float, top_k: float, top_p: float, min_p: float
) -> int:
    if not temperature > 0:
        return int(scores.argmax())
    kept = scores > -math.inf
    if 1 <= top_k < len(scores):
        kept &= scores >= scores.topk(int(top_k)).values[-1]
    ids = kept.nonzero()[:, 0]
    weights = ((scores[ids].double() - scores.max()) / temperature).exp()
    if top_p < 1:
        order = scores[ids].sort(descending=True, stable=True).indices
        sums = weights[order].cumsum(0)
        weights[order[1:][sums[:-1] >= top_p * sums[-1]]] = 0
    sums = weights.where(weights >= min(min_p, 1), 0).cumsum(0)
    return int(ids[(sums > min(max(uniform, 0), _BELOW_ONE) * sums[-1]).int().argmax()])


def draft_tokens(
    op: DraftTokens, tensors: Mapping[str, Tensor], arithmetic: str | None
) -> list[Tensor]:
    history, positions = tensors["history"], tensors["positions"]
    input_ids = positions.new_zeros(len(positions), 1 + op.drafts)
    lengths, matches = torch.zeros_like(positions), torch.zeros_like(positions)
    names = "positions", "slots", "status", "ends"
    rows = zip(*(tensors[name].tolist() for name in names), strict=True)
    for row, (position, slot, status, end) in enumerate(rows):
        if status <= 0 or not _is_inside(history, slot, position):
            continue
        known = history[slot, : position + 1]
        if op.source == "given":
            guesses = tensors["guesses"][: op.drafts, row].tolist()
        else:
            matches[row], following = _look_up(known)
            guesses = (following * op.drafts)[: op.drafts]  # A short loop goes round again.
        ids = [int(known[-1]), *guesses][: max(0, end - 1 - position)]
        lengths[row], input_ids[row, : len(ids)] = len(ids), input_ids.new_tensor(ids)
    return [input_ids, lengths, matches]


def _look_up(known: Tensor) -> tuple[int, list[int]]:
    """The length of the best match, and all that follows it."""
    for length in range(min(LONGEST_MATCH, len(known) - 1), SHORTEST_MATCH - 1, -1):
        starts = (known[:-1].unfold(0, length, 1) == known[-length:]).all(1).nonzero()
        if len(starts):
            return length, known[int(starts[-1]) + length :].tolist()
    return 0, []
