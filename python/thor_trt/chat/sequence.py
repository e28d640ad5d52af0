"""A request as the scheduler holds it, from the queue until its answer ends."""

from __future__ import annotations

from collections.abc import Callable, Iterator

import numpy as np

from thor_trt.chat.drafting import Acceptance
from thor_trt.chat.generation import Channel, FinishReason, Request, Token
from thor_trt.chat.steps import Report, Row
from thor_trt.contracts.tokens import Status
from thor_trt.errors import BadRequest, Error, MachineFault
from thor_trt.models.qwen import LOGIT_ROWS, PREFILL_TOKENS

NO_SLOT = -1


class Sequence:
    def __init__(self, request: Request, channel: Channel, context: int) -> None:
        self.request, self.channel = request, channel
        self.prompt = np.array(request.prompt, np.int32)
        self.tokens = list(request.prompt)  # Then the answer's too.
        self.slot = NO_SLOT
        self.fed = 0  # Without drafts that may still prove wrong.
        self.end = min(len(self.prompt) + request.max_new_tokens, context + 1)
        self.started = self.first_token = 0.0
        self.acceptance = Acceptance()
        self.drafts: list[int] = []  # Of the step that is running.
        self.logits: Callable[[], np.ndarray] | None = None  # Likewise, for log-probabilities.
        # A piece's length changes its rounding, so the cuts follow from the prompt alone.
        length, self.reuses = len(self.prompt), request.on_prompt_logits is None
        size = PREFILL_TOKENS if self.reuses else LOGIT_ROWS
        branches = {x for x in request.branches if 0 < x < length and self.reuses}
        self.cuts = sorted({*range(size, length, size), *branches, length})
        # The cut before a branch serves another question at the end of the same long text.
        self.saved_at = branches | {x - x % size for x in branches}

    def is_long(self, reusable: int) -> bool:
        return len(self.prompt) - self.reuses * reusable > PREFILL_TOKENS

    def row(self) -> Row:
        request, last = self.request, len(self.tokens) - 1
        settings = request.sampler.settings
        return Row(last, self.slot, len(self.prompt), self.end, request.stop_tokens, settings)

    def take(self, report: Report, now: float) -> Iterator[tuple[Token, np.ndarray | None]]:
        """Each new token but a stop token, with its logits if they are wanted."""
        request, channel = self.request, self.channel
        if not self.first_token:
            self.first_token, channel.prefill_seconds = now, now - self.started
        channel.decode_seconds = seconds = now - self.first_token
        logits = self.logits() if self.logits else None
        accepted = max(0, len(report.tokens) - 1)
        self.fed = len(self.tokens) + accepted
        self.acceptance.add(len(self.drafts), accepted)
        request.sampler.advance(report.tokens)
        for index, token in enumerate(report.tokens):
            if token not in request.stop_tokens:
                self.tokens.append(token)
                row = None if logits is None else logits[index]
                yield Token(token, seconds, drafted=index < accepted), row

    def ending(self, report: Report) -> FinishReason | Error | None:
        match report.status:
            case Status.ENDED:
                return "stop" if report.tokens[-1] in self.request.stop_tokens else "length"
            case Status.NOT_FINITE:
                return MachineFault(
                    "the logits are not finite. Check the bundle with `export verify`."
                )
            case Status.NONE_ALLOWED:
                return self.request.sampler.failure or BadRequest("the token mask allows no token.")
        return None
