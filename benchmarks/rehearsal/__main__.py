"""Runs the README's real-model commands at full size, on random weights from a stand-in Hub."""

from __future__ import annotations

import argparse
import signal
import sys
import tempfile
from pathlib import Path


def main() -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.rehearsal", description=__doc__)
    add = parser.add_argument
    add("--only", choices=("wan", "qwen"), help="one model (default: both, one after the other)")
    add("--miniature", action="store_true", help="the same layouts at tiny sizes, for a CPU")
    add("--dry-run", action="store_true", help="give the exports --dry-run, and stop there")
    add("--skip-download", action="store_true", help="write the weights straight into the cache")
    for name, size in {"downloads": 48, "bundles": 44}.items():
        add(f"--{name}", type=Path, metavar="DIR", help=f"needs {size} GiB (default: TMPDIR)")
    add("--json", type=Path, metavar="FILE", help="write the results there after each stage")
    add("--time-limit", type=float, default=900, metavar="S", help="of a stage (default: 900)")
    args = parser.parse_args()
    for folder in args.downloads, args.bundles, args.json and args.json.parent:
        if folder and not folder.is_dir():
            parser.error(f"there is no folder {folder}; make it first")

    from benchmarks.rehearsal.stages import Rehearsal

    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that it cleans up then too.
    with tempfile.TemporaryDirectory(prefix="thor-trt-", dir=args.bundles) as folder:
        rehearsal = Rehearsal(args, Path(folder))
        rehearsal.doctor()
        if args.only != "qwen":
            rehearsal.wan()
        if args.only != "wan":
            rehearsal.qwen()
    return int(any(result["failure"] for result in rehearsal.results))


if __name__ == "__main__":
    sys.exit(main())
