"""The build step as the `engines` and `export` commands see it."""

from __future__ import annotations

import argparse
import shlex
from pathlib import Path

from engines import toolchain
from engines.profiles import Size
from thor_trt.runtime.context import DEFAULT_CONTEXT


def add_build_options(parser: argparse.ArgumentParser) -> None:
    """Adds all but `--dry-run`, which each command defines for itself."""
    group = parser.add_argument_group("engine options")
    group.add_argument(
        "--size",
        action="append",
        type=_size,
        metavar="WxH",
        help="a video size in pixels; repeat it for more (default: 480p and 720p, wide and tall)",
    )
    group.add_argument(
        "--frames",
        type=int,
        metavar="N",
        help="the longest video, in frames (default: 81, or 121 for TI2V)",
    )
    group.add_argument(
        "--max-context",
        type=int,
        metavar="N",
        help=f"the tokens that a language model's cache holds (default: {DEFAULT_CONTEXT})",
    )
    group.add_argument(
        "--allow-portable",
        action="store_true",
        help="build even where this GPU has only the slower portable kernels",
    )


def can_build() -> bool:
    """Whether TensorRT and a GPU are here."""
    return toolchain.is_installed() and toolchain.has_gpu()


def build_from_args(bundle: Path, args: argparse.Namespace) -> None:
    from engines.build import build

    build(bundle, args.size, args.frames, args.max_context, allow_portable=args.allow_portable)


def build_command(bundle: Path, args: argparse.Namespace) -> str:
    """The command to run on Thor."""
    folder = str(bundle)
    words = ["python", "-m", "engines", "build", f"./{folder}" if folder[0] == "-" else folder]
    for size in args.size or ():
        words += ["--size", str(size)]
    if args.frames is not None:
        words += ["--frames", str(args.frames)]
    if args.max_context is not None:
        words += ["--max-context", str(args.max_context)]
    # Thor has no tuned tactics in this release, so the build would stop without this.
    return shlex.join([*words, "--allow-portable"])


def _size(text: str) -> Size:
    width, _, height = text.lower().partition("x")
    if not (width.isdecimal() and height.isdecimal()):
        raise argparse.ArgumentTypeError(f"{text!r} is not a size; write it like 832x480")
    return Size(int(width), int(height))
