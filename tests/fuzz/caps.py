"""Caps on the time and the memory of a piece of Python. Only for a process's main thread."""

import contextlib
import re
import resource
import signal
from pathlib import Path

SECONDS, BYTES = 5, 1 << 30


class TookTooLong(BaseException):
    """Not an Exception, so that the code under test cannot take it for an error of its own."""


def _interrupt(*_):
    raise TookTooLong


@contextlib.contextmanager
def capped(seconds=SECONDS):
    """In CPU time, so that a busy machine fails nothing."""
    held = int(re.search(r"VmData:\s*(\d+)", Path("/proc/self/status").read_text())[1]) << 10
    soft, hard = resource.getrlimit(resource.RLIMIT_DATA)
    most = held + BYTES if hard == resource.RLIM_INFINITY else min(held + BYTES, hard)
    handler = signal.signal(signal.SIGPROF, _interrupt)
    resource.setrlimit(resource.RLIMIT_DATA, (most, hard))
    signal.setitimer(signal.ITIMER_PROF, seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        resource.setrlimit(resource.RLIMIT_DATA, (soft, hard))
        signal.signal(signal.SIGPROF, handler)
