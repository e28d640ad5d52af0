"""The `thor-trt` command.

Each module here is the subcommand of its name. Its docstring is the summary, and it has
`add_options(parser)` and `run(args) -> int`. Whatever is slow to import is imported inside `run`.
"""

from __future__ import annotations

import argparse
import importlib
import pkgutil
from collections.abc import Sequence

from thor_trt.command_line import exit_status


def main(argv: Sequence[str] | None = None) -> int:
    args = _parser().parse_args(argv)
    return exit_status(lambda: args.run(args))


class _PrintVersion(argparse.Action):
    """Unlike argparse's own, it looks the version up only when asked."""

    def __call__(self, parser: argparse.ArgumentParser, *_: object, **__: object) -> None:
        from thor_trt.machine import description

        print(f"thor-trt {description.version() or '(not installed)'}")
        parser.exit()


def _parser() -> argparse.ArgumentParser:
    # Abbreviations would become ambiguous as options are added.
    parser = argparse.ArgumentParser(
        "thor-trt", description="Run a bundle that `python -m export` wrote.", allow_abbrev=False
    )
    parser.add_argument("--version", action=_PrintVersion, nargs=0, help="print the release")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for _, name, _ in pkgutil.iter_modules(__path__):
        module = importlib.import_module(f"{__name__}.{name}")
        command = commands.add_parser(
            name, help=module.__doc__, description=module.__doc__, allow_abbrev=False
        )
        module.add_options(command)
        command.set_defaults(run=module.run)
    return parser
