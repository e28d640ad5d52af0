"""Writes the tables and plots of docs/performance.md, after taking in the rows of any runs."""

from __future__ import annotations

import argparse
import json
import sys
from collections.abc import Sequence
from pathlib import Path

from benchmarks.common.row import write_entries
from benchmarks.page.plots import write_plot
from benchmarks.page.regions import filled
from benchmarks.page.tables import Entry, by_region, region_texts
from thor_trt import Error

PAGE = Path(__file__).parents[2] / "docs" / "performance.md"


def publish(page: Path, runs: Sequence[Path]) -> None:
    """A run replaces all the rows of each benchmark that it has."""
    folder = page.with_suffix("")
    entries = _read(folder / "results.json")
    for run in map(_read, runs):
        renewed = {entry["benchmark"] for entry in run}
        entries = [entry for entry in entries if entry["benchmark"] not in renewed] + run
    text, regions = filled(page.read_text(), region_texts(entries)), by_region(entries)
    for region, rows in regions.items():
        if rows:
            write_plot(folder / f"{region}.svg", region, rows)
    write_entries(folder / "results.json", (row for rows in regions.values() for row in rows))
    page.write_text(text)


def _read(path: Path) -> list[Entry]:
    try:
        entries = json.loads(path.read_text())
        region_texts(entries)
    except (OSError, ValueError, LookupError, TypeError) as error:
        raise Error(
            f"cannot read rows from {path} ({error!r}). Give a file that "
            "`python -m benchmarks --json` wrote."
        ) from None
    return entries


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.page", description=__doc__)
    parser.add_argument("runs", nargs="*", type=Path, metavar="FILE", help="of --json")
    try:
        publish(PAGE, parser.parse_args().runs)
    except Error as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    return 0


if __name__ == "__main__":
    sys.exit(main())
