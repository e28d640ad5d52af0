"""What the exporter, the engines and the runtime agree on for a language model. No torch."""

from __future__ import annotations

from thor_trt.errors import Error

MODEL, PART = "qwen3-next", "decoder"  # In the manifest.
TOKENIZER_FILE, TEMPLATE_FILE = "tokenizer.json", "chat_template.jinja"
DEFAULT_CONTEXT = 32768
PREFILL_TOKENS = 2048  # A longer prompt goes in pieces.
LOGIT_ROWS = 256  # The most that one call gives.


def next_state(name: str) -> str:
    """The output, of a graph or of a plugin, that may share a buffer with the input `name`."""
    return f"next_{name}"


def cache_capacity(max_context: int | None, max_positions: int) -> int:
    if max_context is None:
        return min(DEFAULT_CONTEXT, max_positions)
    if type(max_context) is not int or not 1 <= max_context <= max_positions:
        raise Error(
            f"the maximum context is {max_context!r}; this model takes 1 to {max_positions} tokens."
        )
    return max_context
