"""What every export prints before and while it writes."""

from __future__ import annotations

import math
import sys
from pathlib import Path

from tqdm import tqdm

from export.checkpoints.hub import download_folder
from export.checkpoints.weights import Weights
from export.output.destination import check_space
from export.output.writer import write_part
from export.rounding.matrices import Rounding
from export.surgery.plan import Plan
from thor_trt.bundle.manifest import PartFiles
from thor_trt.errors import amount

_LIBRARY_MEMORY = 1 << 30


def announce_needs(out: Path, download: int, disk: int, memory: int) -> None:
    """In bytes, and `memory` without the libraries. Raises Error if a disk has too little room."""
    print(
        f"Download: {amount(download) if download else 'none'}. Disk: {amount(disk)} in {out}. "
        f"Memory: about {amount(_LIBRARY_MEMORY + memory)}.",
        flush=True,
    )
    check_space({out: disk} | ({download_folder(): download} if download else {}))


def write_with_bar(
    folder: Path, name: str, plan: Plan, weights: Weights, rounding: Rounding
) -> PartFiles:
    total = sum(map(math.prod, weights.shapes.values()))
    interval = 0.1 if sys.stderr.isatty() else 10  # Seconds. Keeps a log short.
    with tqdm(
        desc=name, total=total, unit=" weights", unit_scale=True, mininterval=interval
    ) as bar:
        return write_part(folder, name, plan, weights, bar.update, rounding)
