"""Runs benchmarks by name. docs/performance.md describes each."""

from __future__ import annotations

import argparse
import dataclasses
import importlib
import json
import sys
from pathlib import Path

from benchmarks.row import Row
from thor_trt import Error

# Each is a module here whose `run()` gives rows.
NAMES = sorted(
    path.stem
    for path in Path(__file__).parent.glob("*.py")
    if "\ndef run() -> list[Row]:" in path.read_text()
)


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"of {', '.join(NAMES)}")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the rows here")
    args = parser.parse_args()
    if unknown := sorted(set(args.names) - set(NAMES)):
        parser.error(f"there is no benchmark {unknown[0]}; use {', '.join(NAMES)}")
    if args.json and not args.json.parent.is_dir():
        parser.error(f"--json: there is no folder {args.json.parent}; make it first")

    rows: list[Row] = []
    try:
        for name in args.names or NAMES:
            for row in importlib.import_module(f"benchmarks.{name}").run():
                print(
                    f"{row.name}: {row.ours_ms:.4g} ms, {row.ratio:.2f}x of {row.peer} "
                    f"({row.peer_ms:.4g} ms), error {row.error:.2g}, on {row.card}",
                    flush=True,
                )
                rows.append(row)
    except Error as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    finally:
        if args.json and rows:
            entries = [dataclasses.asdict(row) | {"ratio": row.ratio} for row in rows]
            args.json.write_text(json.dumps(entries, indent=2) + "\n")
    return 0


if __name__ == "__main__":
    sys.exit(main())
