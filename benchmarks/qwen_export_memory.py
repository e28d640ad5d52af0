"""Peak memory of exporting Qwen3-Next-80B at its real width, at several depths. Needs no GPU.

    python -m benchmarks.qwen_export_memory [LAYERS...]

The checkpoint is real safetensors, but every matrix in it is a hole in a sparse file but for its
first row. Zeros cost the quantiser as much memory as any other values.
"""

from __future__ import annotations

import argparse
import json
import math
import os
import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import torch

from benchmarks.qwen_config import NEXT_80B
from export.qwen.config import Config, tensor_shapes

LIMIT_BYTES = 4 << 30


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("layers", nargs="*", type=int, default=[2, 4], help="2 to 48 each")
    peaks = []
    for depth in parser.parse_args().layers:
        with tempfile.TemporaryDirectory() as folder:
            # From the end, so that two layers already hold both kinds.
            _write_checkpoint(Path(folder), replace(NEXT_80B, layers=NEXT_80B.layers[-depth:]))
            start = time.monotonic()
            peaks.append(_peak_of_export(Path(folder)))
        seconds = time.monotonic() - start
        print(f"{depth} layers: peak {peaks[-1] / 2**30:.2f} GiB, {seconds:.0f} s", flush=True)
    return int(max(peaks) > LIMIT_BYTES)


def _write_checkpoint(folder: Path, config: Config) -> None:
    shapes, offsets, size = tensor_shapes(config), {}, 0
    for key, shape in shapes.items():
        offsets[key] = (size, size := size + 2 * math.prod(shape))
    entries = {k: {"dtype": "BF16", "shape": shapes[k], "data_offsets": offsets[k]} for k in shapes}
    header = json.dumps(entries).encode()
    with (folder / "model.safetensors").open("wb") as file:
        start = file.write(len(header).to_bytes(8, "little") + header)
        for key, shape in shapes.items():
            file.seek(start + offsets[key][0])
            file.write(torch.randn(shape[-1]).bfloat16().view(torch.uint8).numpy().data)
        file.truncate(start + size)
    (folder / "config.json").write_text(json.dumps(config.to_transformers()))


def _peak_of_export(folder: Path) -> int:
    command = [sys.executable, "-m", "export", "qwen3-next", "--precision", "nvfp4", "--no-build"]
    paths = ["--model", str(folder), "--out", str(folder / "bundle")]
    child = subprocess.Popen([*command, *paths], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(child.pid, 0)
    if status:
        raise AssertionError("the export failed")
    return usage.ru_maxrss * 1024


if __name__ == "__main__":
    sys.exit(main())
