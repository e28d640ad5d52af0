"""check and time every tactic on this GPU, and every plugin in TensorRT"""

from __future__ import annotations

import argparse


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "It needs no model. The exit status is 1 if a check fails. See docs/thor.md."


def run(args: argparse.Namespace) -> int:
    from thor_trt.selftest import report

    return 0 if report.run() else 1
