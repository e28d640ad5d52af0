"""Which tokens a decoder's state holds, so that a prompt is fed only from where it is new.

DeltaNet's state cannot be cut back as a KV cache can. So beside the live state there is a snapshot,
taken where the next prompt may begin to differ.
"""

from __future__ import annotations

from thor_trt.chat.decoder import Decoder
from thor_trt.chat.sampling import Prediction


class Conversation:
    """A list is emptied while its state changes, so that Ctrl-C never leaves it untrue."""

    def __init__(self, decoder: Decoder) -> None:
        self._decoder = decoder
        self._live: list[int] = []
        self._saved: list[int] = []

    def forget(self) -> None:
        self._live, self._saved = [], []

    def resume(self, prompt: list[int]) -> int:
        """Goes to the longest beginning of `prompt` that a state holds, and gives its length."""
        if not _leads_to(self._saved, prompt):
            self._saved = []
        if not _leads_to(self._live, prompt):
            self._live = []
            if self._saved:
                self._decoder.restore()
                self._live = self._saved.copy()
        return len(self._live)

    def prefill(self, prompt: list[int], settled: int) -> Prediction:
        """After `resume`. Later prompts are expected to begin with the first `settled` tokens."""
        settled = min(settled, len(prompt) - 1)
        if len(self._live) < settled:
            self.feed(prompt[len(self._live) : settled])
        if len(self._saved) < len(self._live) == settled:
            self._saved = []
            self._decoder.save()
            self._saved = self._live.copy()
        return self.feed(prompt[len(self._live) :])

    def feed(self, tokens: list[int]) -> Prediction:
        held, self._live = self._live, []
        prediction = self._decoder.predict(tokens, len(held))
        held += tokens
        self._live = held
        return prediction


def _leads_to(tokens: list[int], prompt: list[int]) -> bool:
    """The prompt must be longer, since only feeding a token gives logits."""
    return 0 < len(tokens) < len(prompt) and prompt[: len(tokens)] == tokens
