"""The options of `python -m export qwen3-next`. Imports nothing heavy, so `--help` is instant."""

from __future__ import annotations

import argparse
from dataclasses import dataclass

from thor_trt.contracts import WeightFormat

EXAMPLE_MODEL = "Qwen/Qwen3-Next-80B-A3B-Instruct"

# Small, and an error in them changes which experts run or how long the state remembers.
_KEPT_IN_BF16 = ("gate", "shared_expert_gate", "in_proj_ba", "in_proj_b", "in_proj_a")


@dataclass(frozen=True)
class Options:
    """What shapes the bundle: the manifest's `options`."""

    precision: WeightFormat  # Of the routed experts.
    dense: WeightFormat  # Of the matrices that every token reads.

    def format_of(self, layer: str) -> WeightFormat:
        """`layer` is the name of a matrix without its ".weight"."""
        if layer.rpartition(".")[2] in (*_KEPT_IN_BF16, "embed_tokens"):
            return "bf16"
        return self.precision if ".experts." in layer else self.dense


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--model",
        metavar="M",
        help=f"a transformers folder or a Hugging Face id, such as {EXAMPLE_MODEL} or "
        "Qwen/Qwen3.5-0.8B (default: a built-in miniature with random weights)",
    )
    parser.add_argument(
        "--precision",
        type=str.lower,
        choices=("nvfp4", "fp8", "bf16"),
        default="fp8",
        help="of the routed experts (default: fp8)",
    )
    parser.add_argument(
        "--dense",
        type=str.lower,
        choices=("fp8", "nvfp4", "keep"),
        help="of the projections, shared experts, plain MLPs and head; keep leaves them in BF16 "
        "(default: fp8, or keep with --precision bf16)",
    )


def resolve_options(args: argparse.Namespace) -> Options:
    if args.dense is None:
        return Options(args.precision, "bf16" if args.precision == "bf16" else "fp8")
    return Options(args.precision, "bf16" if args.dense == "keep" else args.dense)
