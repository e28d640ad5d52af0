"""`python -m export qwen3-next`: check everything that can be checked, then write the bundle."""

from __future__ import annotations

import argparse
import dataclasses
import math
import shlex
import sys
from pathlib import Path

from tqdm import tqdm

from engines import cli as engines
from engines.profiles import qwen_profiles
from export.destination import check_destination, check_space, gibibytes, staged
from export.qwen.config import Config
from export.qwen.costs import THOR_BYTES_PER_SECOND, Costs, costs
from export.qwen.derived import DerivedWeights
from export.qwen.limits import check_kernel_limits
from export.qwen.options import Options
from export.qwen.source import Source, open_source
from export.repository import download_folder
from export.writer import write_part
from thor_trt.bundle import FORMAT_VERSION, Manifest, write_manifest
from thor_trt.runtime.context import MODEL, PART, TEMPLATE_FILE, TOKENIZER_FILE

_GRAPH_BYTES_PER_LAYER = 1 << 16  # Nodes, global scales and padding. It is generous.
_LIBRARY_MEMORY = 1 << 30


def run(args: argparse.Namespace, options: Options) -> None:
    out: Path = args.out
    check_destination(out)
    source = open_source(args.model)
    config = source.config
    check_kernel_limits(config)
    limits = {"max_positions": config.max_positions}
    qwen_profiles(limits, {}, args.size, args.frames, args.max_context)  # Refuses bad values now.

    download, cost = source.download_bytes(), costs(config, options)
    disk = cost.stored + _GRAPH_BYTES_PER_LAYER * len(config.layers)
    disk += sum(map(len, source.text_files.values()))
    if not download:
        source.fetch()
    _describe(source, options, cost)
    print(
        f"Download: {gibibytes(download) if download else 'none'}. "
        f"Disk: {gibibytes(disk)} in {out}. Memory: about {gibibytes(_memory_bytes(config))}.",
        flush=True,
    )
    check_space({out: disk} | ({download_folder(): download} if download else {}))
    if args.dry_run:
        return

    with staged(out) as folder:
        source.fetch()
        write_bundle(folder, source, options)
    print(f"Wrote {out}.")
    if not args.no_build and engines.can_build():
        engines.build_from_args(out, args)
    else:
        model = ["--model", args.model] if source.origin["kind"] == "folder" else []
        print("To compare it with transformers:")
        print(f"  {shlex.join(['python', '-m', 'export', 'verify', str(out), *model])}")
        print(f"To build its engine, on Thor:\n  {engines.build_command(out, args)}")


def _memory_bytes(config: Config) -> int:
    """The libraries, and the largest matrix in FP32 with its codes or a layer's block scales."""
    rows = max(
        config.vocabulary // 16, config.mlp_width, config.experts * config.expert_width // 16
    )
    return _LIBRARY_MEMORY + 6 * rows * config.width


def _describe(source: Source, options: Options, cost: Costs) -> None:
    config = source.config
    experts = f"Routed experts: {options.precision}. " if config.experts else ""
    print(f"Layers: {len(config.layers)}. {experts}Dense layers and head: {options.dense}.")
    if not config.experts and options.precision != options.dense:
        print("Note: this model has no experts, so --dense alone sets its precision.")
    if missing := [
        name for name in (TOKENIZER_FILE, TEMPLATE_FILE) if name not in source.text_files
    ]:
        print(f"Note: without {' and '.join(missing)}, the bundle gives logits but cannot chat.")
    print(
        f"Bytes read per token: {_size(cost.per_token())} (routed experts {_size(cost.experts)}, "
        f"other weights {_size(cost.dense)}, state {_size(cost.state)}), and "
        f"{_size(1000 * cost.cache_per_position)} for each 1000 tokens of context.\n"
        f"Ceiling on Thor, at {THOR_BYTES_PER_SECOND / 1e9:.0f} GB/s: "
        f"{THOR_BYTES_PER_SECOND / cost.per_token():.0f} tokens a second."
    )


def _size(count: int) -> str:
    """Decimal, as bandwidths are."""
    return f"{count / 1e9:.2f} GB" if count >= 1e8 else f"{count / 1e6:.1f} MB"


def write_bundle(folder: Path, source: Source, options: Options) -> None:
    print("Tracing the graph.", flush=True)
    from export.qwen.graph import build_plan

    plan, derived = build_plan(source.config, options)
    weights = DerivedWeights(source.weights, derived, plan.recipes)
    total = sum(map(math.prod, weights.shapes.values()))
    interval = 0.1 if sys.stderr.isatty() else 10  # Seconds. Keeps a log short.
    with tqdm(
        desc=PART, total=total, unit=" weights", unit_scale=True, mininterval=interval
    ) as bar:
        files = write_part(folder, PART, plan, weights, bar.update)
    for name, content in source.text_files.items():
        (folder / name).write_bytes(content)
    manifest = Manifest(
        format_version=FORMAT_VERSION,
        model=MODEL,
        source=source.origin,
        options=dataclasses.asdict(options),
        config={"max_positions": source.config.max_positions, "stop_tokens": source.stop_tokens},
        parts={PART: files},
        files={path.name: path.stat().st_size for path in sorted(folder.iterdir())},
    )
    write_manifest(folder, manifest)
