"""What the exporter, the engines and the runtime agree on for a language model. No torch."""

from __future__ import annotations

from numbers import Integral

from thor_trt.errors import Error
from thor_trt.limits import MAX_CONTEXT

MODEL, PART = "qwen3-next", "decoder"  # In the manifest.
DEFAULT_CONTEXT = 32768
PREFILL_TOKENS = 2048  # A longer prompt goes in pieces.
LOGIT_ROWS = 256  # The most that one call gives.
CANDIDATES = 128  # The best logits that the graph picks. It leaves room for ties and penalties.


def next_state(name: str) -> str:
    """The output, of a graph or of a plugin, that may share a buffer with the input `name`."""
    return f"next_{name}"


def cache_capacity(max_context: int | None, max_positions: int) -> int:
    max_positions = min(max_positions, MAX_CONTEXT)
    if max_context is None:
        return min(DEFAULT_CONTEXT, max_positions)
    if not _is_count(max_context) or max_context > max_positions:
        raise Error(
            f"the maximum context is {max_context!r}; this model takes 1 to {max_positions} tokens."
        )
    return int(max_context)


def check_max_new_tokens(limit: int) -> None:
    if not _is_count(limit):
        raise Error(f"max_new_tokens is {limit!r}; give a positive integer.")


def _is_count(value: int) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool) and value >= 1
