"""Whether the system's memory has room. On Thor it is the GPU's memory too.

CUDA's own figure leaves out the file cache, which is large after a model has been read and which
the kernel gives up on demand. MemAvailable counts it.
"""

from __future__ import annotations

import logging
from pathlib import Path
from typing import NamedTuple

from thor_trt.errors import OutOfMemory
from thor_trt.units import amount

MEMINFO = Path("/proc/meminfo")

logger = logging.getLogger(__name__)


class Memory(NamedTuple):
    """In bytes."""

    total: int
    available: int
    free: int


def measure() -> Memory | None:
    if not MEMINFO.exists():
        return None
    lines = (line.split() for line in MEMINFO.read_text().splitlines())
    kibibytes = {words[0]: int(words[1]) for words in lines}
    return Memory(*(kibibytes[name] << 10 for name in ("MemTotal:", "MemAvailable:", "MemFree:")))


def require(size: int, what: str, advice: str = "Close other programs.") -> None:
    """`size` is in bytes. A system with no /proc/meminfo is not checked."""
    if (memory := measure()) is None:
        return
    _, available, free = memory
    if size > available:
        raise OutOfMemory(
            f"{what} needs at least {amount(size)} of memory, and {amount(available)} is "
            f"available (MemAvailable). {advice}"
        )
    if size > free:
        logger.info("%s takes %s from the file cache.", what, amount(size - free))
