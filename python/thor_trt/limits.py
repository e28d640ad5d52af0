"""The largest inputs, and reading a file within its limit. See docs/reference/limits.md."""

from __future__ import annotations

import errno
import math
from collections.abc import Sequence
from pathlib import Path

from thor_trt.contracts import GatedAttention, SparseAttention, VsaAttention
from thor_trt.contracts.vsa import count_tiles
from thor_trt.errors import amount

MAX_POSITIONS = 1024  # Along one axis of a video: the length of Wan's RoPE tables.
MAX_CONTEXT = GatedAttention().limits()["L"].most
MAX_PROMPT_CHARACTERS = 100_000  # Of a video's prompt.
MAX_CHARACTERS_PER_TOKEN = 32  # Of a chat, on average over the whole context.
MAX_RECORD_BYTES = 16 << 20  # A manifest, or an engine's record.
MAX_TEXT_FILE_BYTES = 128 << 20  # A config, an index of shards, a tokenizer or a chat template.


def fits_attention(grid: Sequence[int], tiled: bool) -> bool:
    """For a video's frames, height and width in tokens."""
    if max(grid) > MAX_POSITIONS:
        return False
    if tiled:
        return VsaAttention().limits()["tiles"].takes(count_tiles(grid))
    return SparseAttention().limits()["tokens"].takes(math.prod(grid))


def read_limited(path: Path, limit: int) -> bytes:
    """Raises OSError, unread, for a file that is too large."""
    if (size := path.stat().st_size) > limit:
        raise OSError(errno.EFBIG, f"it has {amount(size)}, and the limit is {amount(limit)}")
    return path.read_bytes()
