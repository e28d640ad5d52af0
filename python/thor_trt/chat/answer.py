"""An answer that is being streamed, and what it has cost."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Self

from thor_trt.chat.generation import FinishReason, Generation


@dataclass
class Answer(Iterator[str]):
    """Gives the text in pieces. The fields are up to date after each."""

    prompt_tokens: int
    _generation: Generation = field(repr=False, compare=False)
    reused_tokens: int = 0  # Of the prompt, which the prefix cache held.
    tokens: list[int] = field(default_factory=list)  # Without the stop token.
    complete: bool = False  # The model ended it, and not a limit.
    finish_reason: FinishReason | None = None
    prefill_seconds: float = 0.0  # From getting a slot until the first token.
    decode_seconds: float = 0.0  # Since then.
    _pieces: Iterator[str] = field(default=iter(()), repr=False, compare=False)

    def __next__(self) -> str:
        try:
            return next(self._pieces)
        except BaseException:  # Above all Ctrl-C, after which nobody wants the rest.
            self.close()
            raise

    def close(self) -> None:
        """Stops the answer and frees its slot, as dropping it does. Any thread may call it."""
        self._generation.cancel()
        self.finish_reason = self._generation.finish_reason

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def summary(self) -> str:
        """The counts and the tokens a second, in one line."""
        fed, steps = self.prompt_tokens - self.reused_tokens, len(self.tokens) + self.complete - 1
        return (
            f"Prompt: {fed} tokens{_rate(fed, self.prefill_seconds)}"
            + (f", after {self.reused_tokens} reused" if self.reused_tokens else "")
            + f". Answer: {len(self.tokens)} tokens{_rate(steps, self.decode_seconds)}."
        )


def _rate(tokens: int, seconds: float) -> str:
    return f" at {tokens / seconds:.1f} tokens a second" if tokens > 0 and seconds > 0 else ""


def recorded(answer: Answer, generation: Generation) -> Iterator[int]:
    """The generation's ids, each of which is noted in `answer` as it is taken."""
    for token in generation:
        answer.reused_tokens = generation.reused_tokens
        answer.prefill_seconds, answer.decode_seconds = generation.prefill_seconds, token.seconds
        answer.tokens.append(token.id)
        yield token.id
    answer.reused_tokens = generation.reused_tokens
    answer.prefill_seconds = generation.prefill_seconds
    answer.finish_reason = generation.finish_reason
    if generation.finish_reason == "stop":
        answer.complete, answer.decode_seconds = True, generation.decode_seconds
