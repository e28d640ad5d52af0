"""The `thor-trt` command.

Each public module here is the subcommand of its name. Its docstring is the summary, and it has
`add_options(parser)` and `run(args) -> int`. Whatever is slow to import is imported inside `run`.
"""

from __future__ import annotations

import argparse
import contextlib
import importlib
import logging
import os
import pkgutil
import signal
import sys
from collections.abc import Iterator, Sequence

from thor_trt.errors import Error

_USER_MISTAKE = 2
_INTERRUPTED = 128 + signal.SIGINT
_READER_LEFT = 128 + signal.SIGPIPE


def main(argv: Sequence[str] | None = None) -> int:
    args = _parser().parse_args(argv)
    try:
        with _as_a_command():
            status = args.run(args)
            sys.stdout.flush()
            return status
    except BrokenPipeError:  # As in `| head`. Python flushes again as it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return _READER_LEFT
    except Error as error:
        print(f"error: {error}", file=sys.stderr)
        return _USER_MISTAKE
    except ModuleNotFoundError as error:
        print(f"error: {error}. `thor-trt doctor` says what to install.", file=sys.stderr)
        return _USER_MISTAKE
    except KeyboardInterrupt:
        print("interrupted", file=sys.stderr)
        return _INTERRUPTED


@contextlib.contextmanager
def _as_a_command() -> Iterator[None]:
    """Notices go to standard error, and `kill` cleans up as Ctrl-C does."""
    logger, handler = logging.getLogger("thor_trt"), logging.StreamHandler()
    level, on_kill = logger.level, signal.signal(signal.SIGTERM, signal.default_int_handler)
    logger.setLevel(logging.INFO)
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)
        signal.signal(signal.SIGTERM, on_kill)


class _PrintVersion(argparse.Action):
    """Unlike argparse's own, it looks the version up only when asked."""

    def __call__(self, parser: argparse.ArgumentParser, *_: object, **__: object) -> None:
        from thor_trt.selftest import machine

        print(f"thor-trt {machine.version() or '(not installed)'}")
        parser.exit()


def _parser() -> argparse.ArgumentParser:
    # Abbreviations would become ambiguous as options are added.
    parser = argparse.ArgumentParser(
        "thor-trt", description="Run a bundle that `python -m export` wrote.", allow_abbrev=False
    )
    parser.add_argument("--version", action=_PrintVersion, nargs=0, help="print the release")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for _, name, _ in pkgutil.iter_modules(__path__):
        if name.startswith("_"):
            continue
        module = importlib.import_module(f"{__name__}.{name}")
        command = commands.add_parser(
            name, help=module.__doc__, description=module.__doc__, allow_abbrev=False
        )
        module.add_options(command)
        command.set_defaults(run=module.run)
    return parser
