"""The build step as the `engines` and `export` commands see it."""

from __future__ import annotations

import argparse
from collections.abc import Sequence
from pathlib import Path

from engines import toolchain
from thor_trt import models
from thor_trt.machine import gpu_driver
from thor_trt.models.description import Option
from thor_trt.runtime.trt import records


def add_build_options(parser: argparse.ArgumentParser, sizes: Sequence[Option]) -> None:
    """Adds all but `--dry-run`, which each command defines for itself."""
    group = parser.add_argument_group("engine options")
    for option in sizes:
        option.add_to(group)
    group.add_argument(
        "--embed-weights",
        action="store_true",
        help="make self-contained engines, for C++ and trtexec (default: a large part's plugin "
        "weights stay in the bundle, so that the build needs less memory)",
    )
    group.add_argument(
        "--allow-portable",
        action="store_true",
        help="build even if only the slower portable tactic is left for a matrix op",
    )


def _words(args: argparse.Namespace) -> list[str]:
    """The options of the build, as they are given on the command line."""
    words = []
    for option in models.all_options("build_options"):
        if (value := getattr(args, option.name, None)) is not None:
            words += [
                y for x in (value if option.repeats else [value]) for y in (option.flag, str(x))
            ]
    words += ["--embed-weights"] * args.embed_weights
    return words + ["--allow-portable"] * args.allow_portable


def can_build() -> bool:
    """Whether TensorRT and a GPU are here."""
    return toolchain.is_installed() and gpu_driver.first_gpu() is not None


def build_from_args(bundle: Path, args: argparse.Namespace) -> None:
    from engines.build import build

    build(bundle, args, _words(args))


def build_command(bundle: Path, args: argparse.Namespace) -> str:
    """The command to run on Thor."""
    return records.build_command(bundle, _words(args))
