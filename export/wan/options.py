"""The options of `python -m export wan22`. Imports nothing heavy, so that `--help` is instant."""

from __future__ import annotations

import argparse
from dataclasses import dataclass
from typing import Literal

from thor_trt.contracts import WeightFormat
from thor_trt.errors import Error

Attention = Literal["fp8", "bf16", "mxfp8", "vsa"]

EXAMPLE_MODEL = "Wan-AI/Wan2.2-T2V-A14B-Diffusers"


@dataclass(frozen=True)
class Options:
    """What shapes the bundle: the manifest's `options`."""

    precision: WeightFormat
    attention: Attention
    sparsity: float
    plugins: bool


def attention_arithmetic(attention: str, precision: str) -> Literal["fp8", "bf16"]:
    """Of cross-attention in every mode, and of self-attention in all but mxfp8."""
    decides = attention if attention in ("fp8", "bf16") else precision
    return "bf16" if decides == "bf16" else "fp8"


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--model",
        action="append",
        metavar="M",
        help=f"a diffusers folder or a Hugging Face id, such as {EXAMPLE_MODEL} "
        "(default: a built-in miniature with random weights)",
    )
    parser.add_argument(
        "--precision",
        type=str.lower,
        choices=("nvfp4", "fp8", "bf16"),
        help="of the blocks' linear layers (default: fp8)",
    )
    parser.add_argument(
        "--attention",
        type=str.lower,
        choices=("fp8", "bf16", "mxfp8", "vsa"),
        help="the kind of self-attention (default: fp8, or bf16 with --precision bf16)",
    )
    parser.add_argument(
        "--sparsity",
        type=float,
        default=0.0,
        metavar="F",
        help="the share of key blocks that self-attention skips, below 1 (default: 0, dense)",
    )
    parser.add_argument(
        "--no-plugins",
        action="store_true",
        help="write the traced graph, in standard ONNX ops: BF16 and dense",
    )


def resolve_options(args: argparse.Namespace) -> Options:
    if args.model and len(args.model) > 1:
        raise Error("--model was given more than once. One diffusers folder holds both experts.")
    if not 0 <= args.sparsity < 1:
        raise Error(f"--sparsity is {args.sparsity}; use a value from 0 (dense) up to, but not, 1.")
    if args.no_plugins:
        for name, plain in {"precision": "bf16", "attention": "bf16", "sparsity": 0}.items():
            if (value := getattr(args, name)) not in (None, plain):
                raise Error(
                    f"--{name} {value} needs plugins; the --no-plugins graph is BF16 and dense. "
                    "Leave out one of the two."
                )
    if args.attention == "mxfp8" and args.sparsity:
        raise Error(
            f"--attention mxfp8 is dense, so it cannot have --sparsity {args.sparsity}. "
            "Use --attention fp8 or vsa, or --sparsity 0."
        )
    precision: WeightFormat = args.precision or ("bf16" if args.no_plugins else "fp8")
    attention: Attention = args.attention or ("bf16" if precision == "bf16" else "fp8")
    return Options(precision, attention, args.sparsity, not args.no_plugins)
