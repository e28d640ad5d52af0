"""The build step as the `engines` and `export` commands see it."""

from __future__ import annotations

import argparse
from pathlib import Path

from engines import toolchain
from engines.profiles import Size
from engines.request import Request
from thor_trt.command_line import video_size
from thor_trt.machine import gpu_driver
from thor_trt.models.qwen import DEFAULT_CONTEXT
from thor_trt.runtime.trt import records


def add_build_options(parser: argparse.ArgumentParser) -> None:
    """Adds all but `--dry-run`, which each command defines for itself."""
    group = parser.add_argument_group("engine options")
    group.add_argument(
        "--size",
        action="append",
        type=_size,
        metavar="WxH",
        help="a video size in pixels; repeat it for more (default: the model's own size; for "
        "image-to-video, every usual proportion at that area)",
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


def _request(args: argparse.Namespace) -> Request:
    return Request(
        args.size, args.frames, args.max_context, args.embed_weights, args.allow_portable
    )


def can_build() -> bool:
    """Whether TensorRT and a GPU are here."""
    return toolchain.is_installed() and gpu_driver.first_gpu() is not None


def build_from_args(bundle: Path, args: argparse.Namespace) -> None:
    from engines.build import build

    build(bundle, _request(args))


def build_command(bundle: Path, args: argparse.Namespace) -> str:
    """The command to run on Thor."""
    return records.build_command(bundle, _request(args).words())


def _size(text: str) -> Size:
    return Size(*video_size(text))
