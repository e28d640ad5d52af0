"""Checks the method behind `thor-trt inspect`'s bytes against Nsight Compute's DRAM counters.

Run it on Hopper with the emulated library (docs/develop/emulation.md): `python -m
benchmarks.traffic`. Each plugin of an NVFP4 block of A14B runs once at 480x832x81, and its `sm90`
launches are counted as Thor's are. That library gives them Thor's 20 SMs, and shards that fill as
much of L2 as on Thor.
"""

from __future__ import annotations

import csv
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from thor_trt import Error
from thor_trt.contracts import Op, Shape

TOLERANCE = 0.15  # For the block. Up to a whole L2 of each launch's writes is not yet in DRAM.
_METRICS = "dram__bytes_read.sum,dram__bytes_write.sum"
_SEPARATOR = "spin_kernel"  # torch.cuda._sleep's, which follows each plugin.
_COUNTED = "counted"


def main() -> int:
    try:
        counted, measured = _profile()
    except Error as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    rows = [(name, size, found) for (name, size), found in zip(counted, measured, strict=True)]
    total, total_found = sum(size for _, size in counted), sum(measured)
    for name, size, found in (*rows, ("block", total, total_found)):
        ratio = found / size
        print(f"{name:<14} counted {size / 1e6:5.0f} MB, DRAM {found / 1e6:5.0f} MB: {ratio:.2f}")
    return int(abs(total_found / total - 1) > TOLERANCE)


def _profile() -> tuple[list[tuple[str, int]], list[float]]:
    if not (ncu := shutil.which("ncu")):
        raise Error("this needs Nsight Compute's `ncu` on the PATH.")
    with tempfile.TemporaryDirectory() as folder:
        log = Path(folder, "ncu.csv")
        # Both counters fit one pass, so no kernel is replayed. L2 is emptied before each launch.
        command = [
            *(ncu, "--metrics", _METRICS, "--clock-control", "none", "--cache-control", "all"),
            *(
                "--profile-from-start",
                "off",
                "--csv",
                "--print-units",
                "base",
                "--log-file",
                str(log),
            ),
            *(sys.executable, "-c", "from benchmarks.traffic import _launch; _launch()"),
        ]
        child = subprocess.run(command, capture_output=True, text=True)
        text = log.read_text() if log.exists() else ""
    lines = (line.split() for line in child.stdout.splitlines() if line.startswith(_COUNTED))
    counted = [(name, int(size)) for _, name, size in lines]
    measured = _bytes_between_separators(text)
    if child.returncode or not counted or len(counted) != len(measured):
        raise Error(f"ncu did not measure every plugin:\n{text[-1500:]}{child.stderr[-1500:]}")
    return counted, measured


def _bytes_between_separators(log: str) -> list[float]:
    """The log has one row for each metric of each launch."""
    totals: list[float] = []
    separated = True
    for row in csv.DictReader(line for line in log.splitlines() if line.startswith('"')):
        if _SEPARATOR in row["Kernel Name"]:
            separated = True
            continue
        if separated:
            totals.append(0)
        totals[-1] += float(row["Metric Value"].replace(",", ""))
        separated = False
    return totals


def _block() -> Iterator[tuple[str, Op, dict[str, Shape]]]:
    from thor_trt.contracts import FusedLinear, Nvfp4SplitNFfn, ProjectedAttention

    grid, width, hidden, heads, text = (1, 21, 30, 52), 5120, 13824, 40, (1, 512)

    def weight(outputs: int, inputs: int = width, prefix: str = "") -> dict[str, Shape]:
        shapes = {"weight": (outputs, inputs // 2), "block_scales": (outputs, inputs // 16)}
        ports = {**shapes, "global_scales": (1,), "bias": (outputs,)}
        return {prefix + port: shape for port, shape in ports.items()}

    common: dict[str, Shape] = {
        **dict.fromkeys(("x", "residual"), (*grid, width)),
        **dict.fromkeys(("norm_weight", "norm_bias", "query_gain", "key_gain"), (width,)),
        **{"modulation_table": (1, 6, width), "modulation": (1, 1, 6, width)},
        **{"kept_blocks": (1,), "context": (*text, 2 * width)},
        **dict.fromkeys(("hidden_bound", "query_bound"), (2,)),
        **weight(width, width, "query_"),
        **weight(width, width, "out_"),
        **weight(hidden, width, "up_"),
        **weight(width, hidden, "down_"),
    }
    yield "attn1.to_qkv", FusedLinear("nvfp4", norm="modulated"), common | weight(3 * width)
    yield "attn1", ProjectedAttention(heads), common | {"x": (*grid, 3 * width)}
    yield "attn2.to_kv", FusedLinear("nvfp4"), common | weight(2 * width) | {"x": (*text, width)}
    yield "attn2", ProjectedAttention(heads, "cross"), common
    yield "ffn", Nvfp4SplitNFfn(), common


def _launch() -> None:
    """Runs under ncu, which watches only the plugins and their separators."""
    import torch

    from benchmarks.common.timing import require_gpu
    from tests.plugins.ops.harness import is_emulated
    from thor_trt.costs.calls import Call
    from thor_trt.costs.traffic import Gpu, cost_of
    from thor_trt.kernels import native

    require_gpu()
    l2_bytes = torch.cuda.get_device_properties(0).L2_cache_size
    if is_emulated():
        # Hopper keeps what all SMs read in both halves of its L2. A third of this is half of one.
        l2_bytes = l2_bytes * 3 // 4
        os.environ["THOR_TRT_TEST_SMALL_HOPPER_L2"] = str(l2_bytes)
    gpu = Gpu(shard_bytes=l2_bytes // 3, has_fp4=False)
    kept = 25  # A tenth of the key blocks.

    def tensor(shape: Shape, dtype: str) -> torch.Tensor:
        if dtype == "int32":
            return torch.full(shape, kept, dtype=torch.int32, device="cuda")
        if dtype == "int8":  # Finite in E4M3.
            return torch.randint(64, shape, dtype=torch.int8, device="cuda")
        return torch.randn(shape, dtype=getattr(torch, dtype), device="cuda")

    for name, op, shapes in _block():
        tactic = native.tactic(op)
        if tactic.name != "sm90":
            raise Error(f"this counts the tactic sm90, but this GPU takes {tactic.name}.")
        call = Call(op, {port: shapes[port] for port in op.inputs()}, kept)
        inputs = [tensor(shapes[port], dtype) for port, dtype in op.inputs().items()]
        with torch.cuda.profiler.profile():
            native.run(op, inputs, tactic)
            torch.cuda._sleep(1)
            torch.cuda.synchronize()
        print(_COUNTED, name, cost_of(call, gpu).bytes, flush=True)


if __name__ == "__main__":
    sys.exit(main())
