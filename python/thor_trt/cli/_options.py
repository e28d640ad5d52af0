"""Options that several subcommands take."""

from __future__ import annotations

import argparse
from pathlib import Path


def add_bundle(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("bundle", type=Path, metavar="DIR", help="what `python -m export` wrote")


def add_backend(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--backend",
        type=str.lower,
        default="auto",
        metavar="B",
        help="tensorrt, cuda, reference (any CPU), or auto (the default)",
    )
