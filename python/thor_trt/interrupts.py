"""Ctrl-C, `kill` and a lost terminal all reach a command as KeyboardInterrupt, so it cleans up."""

from __future__ import annotations

import contextlib
import signal
import sys
import threading
from collections.abc import Iterator
from typing import NoReturn

_RETRY_SECONDS = 0.1  # Enough for the finaliser to end, even on a busy machine.


@contextlib.contextmanager
def raised() -> Iterator[None]:
    kills = [signal.SIGTERM]
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # Under nohup, the work goes on.
        kills.append(signal.SIGHUP)
    with contextlib.ExitStack() as undo:
        for number in kills:
            undo.callback(signal.signal, number, signal.signal(number, _on_kill))
        undo.enter_context(_repeated_if_dropped())
        yield


def is_kill(interrupt: BaseException) -> bool:
    """A command that outlives Ctrl-C must still end at the others."""
    return signal.SIGTERM in interrupt.args


def _on_kill(*_: object) -> NoReturn:
    raise KeyboardInterrupt(signal.SIGTERM)


@contextlib.contextmanager
def _repeated_if_dropped() -> Iterator[None]:
    """Python drops an interrupt that lands in a `__del__`, as it often does during a trace."""
    report, main_thread = sys.unraisablehook, threading.get_ident()
    retries: list[threading.Timer] = []

    def hook(dropped: sys.UnraisableHookArgs) -> None:
        if not isinstance(dropped.exc_value, KeyboardInterrupt):
            report(dropped)
            return
        number = signal.SIGTERM if is_kill(dropped.exc_value) else signal.SIGINT
        # Later, or it would be dropped here too.
        retry = threading.Timer(_RETRY_SECONDS, signal.pthread_kill, [main_thread, number])
        retry.start()
        retries.append(retry)

    sys.unraisablehook = hook
    try:
        yield
    finally:
        sys.unraisablehook = report
        for retry in retries:  # None may arrive once the handlers are gone.
            retry.join()
