"""What `thor-trt`, `python -m export` and `python -m engines` share: options, and how they end."""

from __future__ import annotations

import argparse
import contextlib
import io
import logging
import os
import signal
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from thor_trt import interrupts
from thor_trt.errors import Error

_USER_MISTAKE = 2
_INTERRUPTED = 128 + signal.SIGINT
_READER_LEFT = 128 + signal.SIGPIPE
_PACKAGES = ("thor_trt", "export", "engines")


def exit_status(command: Callable[[], int]) -> int:
    """Runs `command`. A user's mistake ends in one message and no traceback."""
    _prepare_streams()
    try:
        with interrupts.raised(), _showing_notices():
            status = command()
            sys.stdout.flush()
            return status
    except BrokenPipeError:  # As in `| head`.
        return _READER_LEFT
    except (Error, OSError) as error:
        _say(f"error: {error}")
        return _USER_MISTAKE
    except ModuleNotFoundError as error:
        _say(f"error: {error}. `thor-trt doctor` says what to install.")
        return _USER_MISTAKE
    except KeyboardInterrupt:
        _say("interrupted")
        return _INTERRUPTED
    finally:
        _drop_unwritable_output()


def _prepare_streams() -> None:
    """Neither a closed stream nor a character that the locale lacks may stop a command."""
    for name, mode in (("stdin", "r"), ("stdout", "w"), ("stderr", "w")):
        if getattr(sys, name) is None:
            setattr(sys, name, Path(os.devnull).open(mode))  # noqa: SIM115  It stays open.
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")


def _say(message: str) -> None:
    with contextlib.suppress(OSError):  # The exit status still tells.
        print(message, file=sys.stderr)


def _drop_unwritable_output() -> None:
    """Python flushes again as it exits, and a failure there would replace the exit status."""
    for stream in (sys.stdout, sys.stderr):
        try:
            stream.flush()
        except OSError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


@contextlib.contextmanager
def _showing_notices() -> Iterator[None]:
    handler = logging.StreamHandler()
    with contextlib.ExitStack() as undo:
        for logger in map(logging.getLogger, _PACKAGES):
            undo.callback(logger.setLevel, logger.level)
            undo.callback(logger.removeHandler, handler)
            logger.setLevel(logging.INFO)
            logger.addHandler(handler)
        yield


def path(text: str) -> Path:
    """A shell leaves the tilde of `--out=~/x` as it is."""
    return Path(os.path.expanduser(text))  # noqa: PTH111 (Path's raises for an unknown user)


def checked_text(text: str, name: str) -> str:
    """An argument or a line of input, without the byte order mark of the file that it came from."""
    try:
        text.encode()  # Python keeps each byte that it cannot decode as a lone surrogate.
    except UnicodeEncodeError:
        raise Error(f"{name} is not UTF-8 text. Convert it, for instance with iconv.") from None
    return text.removeprefix("\N{BYTE ORDER MARK}")


def add_bundle(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("bundle", type=path, metavar="DIR", help="what `python -m export` wrote")


def add_drafts(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--drafts",
        type=int,
        metavar="N",
        help="the most tokens that a step guesses ahead; 0 is none (default: 3 on a GPU)",
    )


def add_chat_template(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--chat-template", type=path, metavar="FILE", help="a Jinja file to replace the bundle's"
    )


class Size(NamedTuple):
    width: int
    height: int

    def __str__(self) -> str:
        return f"{self.width}x{self.height}"


def video_size(text: str) -> Size:
    width, _, height = text.lower().partition("x")
    if not (width.isdecimal() and height.isdecimal()):
        raise argparse.ArgumentTypeError(f"{text!r} is not a size; write it like 832x480")
    return Size(int(width), int(height))


def add_backend(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--backend",
        type=str.lower,
        default="auto",
        metavar="B",
        help="tensorrt, cuda, reference (any CPU), or auto (the default)",
    )
