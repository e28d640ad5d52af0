"""Makes sure that Ctrl-C and SIGTERM stop an export."""

from __future__ import annotations

import _thread
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager

_RETRY_SECONDS = 0.01


@contextmanager
def insisting_on_interrupts() -> Iterator[None]:
    """Python drops an interrupt that lands in a `__del__`, as it often does during a trace."""
    report = sys.unraisablehook

    def hook(dropped: sys.UnraisableHookArgs) -> None:
        if dropped.exc_type is not KeyboardInterrupt:
            report(dropped)
            return
        # Later, or it would be dropped here too. As SIGTERM, since a background job ignores SIGINT.
        threading.Timer(_RETRY_SECONDS, _thread.interrupt_main, [signal.SIGTERM]).start()

    sys.unraisablehook = hook
    try:
        yield
    finally:
        sys.unraisablehook = report
