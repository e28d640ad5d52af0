"""Whether the system's memory has room. On Thor it is the GPU's memory too.

No single figure says so. CUDA's own is MemFree, which leaves out the file cache. MemAvailable
counts that, but leaves out the pages that the GPU's driver keeps after a process has ended.
"""

from __future__ import annotations

import contextlib
import logging
import os
from pathlib import Path
from typing import NamedTuple

from thor_trt.errors import OutOfMemory, amount
from thor_trt.machine import gpu_driver

MEMINFO = Path("/proc/meminfo")
DROP_CACHES = "sudo sysctl -w vm.drop_caches=3"
_IN_USE = ("AnonPages:", "Shmem:", "SUnreclaim:", "PageTables:", "KernelStack:", "Hugetlb:")

logger = logging.getLogger(__name__)


class Memory(NamedTuple):
    """In bytes."""

    total: int
    available: int
    free: int
    unlisted: int  # Neither available nor in a listed use. On Thor, the GPU's driver has it.


def measure() -> Memory | None:
    if not MEMINFO.exists():
        return None
    lines = (line.split() for line in MEMINFO.read_text().splitlines())
    sizes = {words[0]: int(words[1]) << 10 for words in lines}
    total, available, free = (sizes[x] for x in ("MemTotal:", "MemAvailable:", "MemFree:"))
    in_use = sum(sizes.get(name, 0) for name in _IN_USE)
    return Memory(total, available, free, max(0, total - available - in_use))


def require(size: int, what: str, advice: str = "Close other programs.", *, held: int = 0) -> None:
    """Refuses `size` bytes only if the pages that the driver may be keeping could not cover them.

    `held` is the GPU memory that this process is using, which the driver cannot give again.
    A system with no /proc/meminfo is not checked.
    """
    if (memory := measure()) is None:
        return
    if size <= memory.available:
        if size > memory.free:
            logger.info("%s takes %s from the file cache.", what, amount(size - memory.free))
        return
    shortage = (
        f"{what} needs at least {amount(size)} of memory, and {amount(memory.available)} is "
        "available (MemAvailable)."
    )
    kept = max(0, memory.unlisted - held) if gpu_driver.shares_host_memory() else 0
    if size > memory.available + kept:
        raise OutOfMemory(f"{shortage} {advice}")
    logger.warning(
        "%s Going on, since the GPU's driver may be keeping up to %s from programs that have "
        "ended. If memory runs out, close other programs that use the GPU, and run `%s`.",
        shortage,
        amount(kept),
        DROP_CACHES,
    )


def release_file_cache(path: Path, offset: int = 0, size: int = 0) -> None:
    """Drops a file's cached pages, by default all, if the GPU shares the system's memory.

    Call it on what has been copied to the GPU. With a GPU that has memory of its own it does
    nothing, since there the cache costs nothing and speeds up the next load.
    """
    if not gpu_driver.shares_host_memory():
        return
    with contextlib.suppress(OSError), path.open("rb") as file:  # It is only advice.
        with contextlib.suppress(OSError):  # A read-only file system may refuse.
            os.fdatasync(file.fileno())  # Pages that are not written yet would stay.
        os.posix_fadvise(file.fileno(), offset, size, os.POSIX_FADV_DONTNEED)
