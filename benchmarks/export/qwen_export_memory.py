"""Peak memory of exporting Qwen3-Next-80B at its real width, at several depths. Needs no GPU.

    python -m benchmarks.export.qwen_export_memory [--stored bf16|fp8|nvfp4] [LAYERS...]

The checkpoint is real safetensors in a sparse file, all zeros, which cost as much memory as any
other values. The bundle is thrown away as it is written, though export wants the room to be free.
"""

from __future__ import annotations

import argparse
import contextlib
import json
import math
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from benchmarks.qwen.qwen_config import NEXT_80B
from export.checkpoints.fp8_blocks import FP8_BLOCK
from export.checkpoints.tensor_files import TYPES
from export.qwen.config import HEAD, Config
from export.qwen.options import may_be_quantised
from export.qwen.shapes import tensor_shapes
from thor_trt.contracts import Shape
from thor_trt.formats import NVFP4_BLOCK

LIMIT_BYTES = 4 << 30


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("layers", nargs="*", type=int, default=[2, 4], help="2 to 48 each")
    parser.add_argument("--stored", choices=("bf16", "fp8", "nvfp4"), default="bf16")
    args, peaks = parser.parse_args(), []
    for depth in args.layers:
        # From the end, so that two layers already hold both kinds.
        config = replace(NEXT_80B, layers=NEXT_80B.layers[-depth:])
        with tempfile.TemporaryDirectory() as folder:
            _write_checkpoint(Path(folder), config, args.stored)
            peaks.append(_peak_of_export(Path(folder), "fp8" if args.stored == "fp8" else "nvfp4"))
        print(f"{depth} layers stored in {args.stored}: {peaks[-1] / 2**30:.2f} GiB", flush=True)
    return int(max(peaks) > LIMIT_BYTES)


def _tensors(config: Config, stored: str) -> Iterator[tuple[str, str, Shape]]:
    """Keys, types and shapes: FP8 as Qwen stores it, and NVFP4 as ModelOpt does."""
    for key, shape in tensor_shapes(config).items():
        layer = key.removesuffix(".weight")
        if stored == "bf16" or len(shape) != 2 or key == HEAD or not may_be_quantised(layer):
            yield key, "BF16", shape
        elif stored == "fp8":
            yield key, "F8_E4M3", shape
            yield f"{key}_scale_inv", "F32", tuple(size // FP8_BLOCK for size in shape)
        else:
            yield key, "U8", (shape[0], shape[1] // 2)
            yield f"{key}_scale", "F8_E4M3", (shape[0], shape[1] // NVFP4_BLOCK)
            yield f"{key}_scale_2", "F32", ()
            yield f"{layer}.input_scale", "F32", ()


def _write_checkpoint(folder: Path, config: Config, stored: str) -> None:
    entries, size = {}, 0
    for key, dtype, shape in _tensors(config, stored):
        offsets = (size, size := size + TYPES[dtype].itemsize * math.prod(shape))
        entries[key] = {"dtype": dtype, "shape": shape, "data_offsets": offsets}
    header = json.dumps(entries).encode()
    with (folder / "model.safetensors").open("wb") as file:
        file.truncate(file.write(len(header).to_bytes(8, "little") + header) + size)
    writer = {"quantization_config": {"quant_method": "modelopt"}} if stored == "nvfp4" else {}
    (folder / "config.json").write_text(json.dumps(config.to_transformers() | writer))


def _peak_of_export(folder: Path, precision: str) -> int:
    command = [sys.executable, "-m", "export", "qwen3-next", "--precision", precision, "--no-build"]
    paths = ["--model", str(folder), "--out", str(folder / "bundle")]
    child = subprocess.Popen([*command, *paths], stdout=subprocess.DEVNULL)
    while not (ended := os.wait4(child.pid, os.WNOHANG))[0]:
        with contextlib.suppress(FileNotFoundError):
            for data in folder.rglob("*.onnx.data"):
                os.truncate(data, 0)
        time.sleep(1)
    _, status, usage = ended
    if status:
        raise AssertionError("the export failed")
    return usage.ru_maxrss * 1024


if __name__ == "__main__":
    sys.exit(main())
