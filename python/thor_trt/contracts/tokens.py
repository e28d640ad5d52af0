"""The ends of a language model's step: the tokens that go in, and those that come out."""

from __future__ import annotations

from dataclasses import dataclass
from enum import IntEnum
from typing import Literal

from thor_trt.contracts.base import Contract, Limit, Limits, Ports, Shape, Shapes

SHORTEST_MATCH, LONGEST_MATCH = 3, 8

_STEP_TOKENS = 32
_LIMITS = {"B": Limit(1024), "L": Limit(2**23, step=4)}


class Status(IntEnum):
    GOES_ON = 1
    ENDED = 0
    NOT_FINITE = -1
    NONE_ALLOWED = -2


@dataclass(frozen=True)
class SampleTokens(Contract):
    """Draws each sequence's next token, and one more for as long as its drafts prove right.

    Row t of a sequence scores the token at `position + t + 1`. Its logits pass through the
    penalties, the mask, top-k, the temperature, top-p and min-p. With what is left in the order of
    the ids, the token is the first whose cumulative probability exceeds the row's uniform number.
    It counts if every earlier row drew the draft that follows it, and none ended the sequence. So
    drafts change how many tokens a step gives, but never which.

    Attributes:
        has_mask: 1 adds `masks`.

    Inputs:
        logits [B, T, V]
        input_ids [B, T]: Each sequence's last token, and then its drafts.
        lengths [B]: The true rows, clamped to 0..T and to the room in `history`.
        positions [B]: Where the last token is in `history`. A sequence whose position or slot lies
            outside `history` has no rows.
        slots [B]: The row of `history` that each sequence has. They must differ.
        history [N, L]: The prompt, and then the answer.
        prompt_lengths [B]: The presence and frequency penalties count only later tokens.
        ends [B]: A sequence ends when it has this many tokens.
        stops [B, S]: It also ends with any of these ids. Pad them with -1.
        settings [B, 7]: Temperature, top-k, top-p, min-p, and the repetition, presence and
            frequency penalties. A temperature of 0 takes the best score's lowest id, and a top-k of
            0 keeps all. Top-k keeps every tie; top-p keeps the lowest ids of a tie.
        uniforms [B, T]: From 0 to 1.
        masks [B, T, (V + 31) // 32]: Bit `id % 32` of word `id // 32` allows a token.

    Outputs:
        tokens [B, T]: Zero after the first `counts`.
        counts [B]: The tokens that count: one more than the accepted drafts, if nothing failed.
        status [B]: 1 if the sequence goes on, 0 if it has ended or had no rows, -1 if a row has a
            NaN or an infinite best logit, and -2 if a mask allows no token.
        next_positions [B]: `positions + counts`.
        next_history [N, L]: With the new tokens.
    """

    has_mask: int = 0

    def inputs(self) -> Ports:
        integers = "input_ids", "lengths", "positions", "slots", "history", "prompt_lengths"
        ports: Ports = {"logits": "bfloat16"}
        ports |= dict.fromkeys((*integers, "ends", "stops"), "int32")
        ports |= {"settings": "float32", "uniforms": "float32"}
        return ports | {"masks": "int32"} if self.has_mask else ports

    def outputs(self) -> Ports:
        names = "tokens", "counts", "status", "next_positions", "next_history"
        return dict.fromkeys(names, "int32")

    def output_shapes(self, shapes: Shapes) -> list[Shape]:
        return [shapes["input_ids"], *[shapes["positions"]] * 3, shapes["history"]]

    def limits(self) -> Limits:
        return {**_LIMITS, "T": Limit(_STEP_TOKENS), "V": Limit(2**19)}


@dataclass(frozen=True)
class DraftTokens(Contract):
    """A step's input: each sequence's last token, and then guesses at those that will follow.

    A lookup finds the longest earlier run, of 3 to 8 tokens, that equals the end of the sequence,
    and guesses that the same tokens follow again. Of equally long runs it takes the latest.

    Attributes:
        drafts: The most guesses for a sequence.
        source: Whether they are looked up in `history`, or given in `guesses`.

    Inputs:
        history [N, L]: As in `SampleTokens`.
        positions [B]: Where the last token is in `history`.
        slots [B]: The row of `history` that each sequence has.
        status [B]: A sequence is padding unless this is positive, and its position and slot lie
            inside `history`.
        ends [B]: No row is spent on a token that would make the sequence longer than this.
        guesses [D, B]: D is at least 1, and at least `drafts`.

    Outputs:
        input_ids [B, 1 + drafts]: Zero after the first `lengths`.
        lengths [B]
        matches [B]: The length of the run that a lookup found, or 0.
    """

    drafts: int = 0
    source: Literal["lookup", "given"] = "lookup"

    def inputs(self) -> Ports:
        given = ["guesses"] * (self.source == "given")
        return dict.fromkeys(("history", "positions", "slots", "status", "ends", *given), "int32")

    def outputs(self) -> Ports:
        return dict.fromkeys(("input_ids", "lengths", "matches"), "int32")

    def output_shapes(self, shapes: Shapes) -> list[Shape]:
        batch = shapes["positions"]
        return [(*batch, 1 + self.drafts), batch, batch]

    def limits(self) -> Limits:
        return {"drafts": Limit(_STEP_TOKENS - 1), **_LIMITS}
