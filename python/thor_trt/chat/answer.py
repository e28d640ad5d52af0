"""An answer that is being streamed, and what it has cost."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field


@dataclass
class Answer(Iterator[str]):
    """Gives the text in pieces. The fields are up to date after each."""

    prompt_tokens: int
    reused_tokens: int = 0  # Of the prompt, which an earlier turn had processed.
    tokens: list[int] = field(default_factory=list)  # Without the stop token.
    complete: bool = False  # The model ended it, and not `max_new_tokens`.
    prefill_seconds: float = 0.0  # Until the first token.
    decode_seconds: float = 0.0  # Since then, with the caller's time between pieces.
    _pieces: Iterator[str] = field(default=iter(()), repr=False, compare=False)

    def __next__(self) -> str:
        return next(self._pieces)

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
