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
from export.checkpoint import storage_of
from export.destination import check_destination, check_space, gibibytes, staged
from export.error_report import write_report
from export.precision import Layer, check_scale_search
from export.qwen import notices
from export.qwen.config import EMBEDDING, HEAD, Config
from export.qwen.costs import costs
from export.qwen.derived import DerivedWeights
from export.qwen.options import Options, resolve_options
from export.qwen.precision import calibrate, choose_layers, own_precision
from export.qwen.source import Source, open_source
from export.repository import download_folder
from export.writer import Rounding, write_part
from thor_trt.bundle import FORMAT_VERSION, Manifest, write_manifest
from thor_trt.errors import Error
from thor_trt.runtime.context import MODEL, PART

_GRAPH_BYTES_PER_LAYER = 1 << 16  # Nodes, global scales and padding. It is generous.
_BYTES_PER_MATRIX = 160  # Its global scale, and its lines in the report.
_LIBRARY_MEMORY = 1 << 30


def run(args: argparse.Namespace) -> None:
    out: Path = args.out
    check_destination(out)
    source = open_source(args.model)
    config = source.config
    limits = {"max_positions": config.max_positions}
    qwen_profiles(limits, {}, args.size, args.frames, args.max_context)  # Refuses bad values now.
    options = resolve_options(args, own_precision(source.weights))
    layers = choose_layers(source.weights, options)
    _check_options(source, options, layers)

    download, cost = source.download_bytes(), costs(config, options, layers)
    disk = cost.stored + _GRAPH_BYTES_PER_LAYER * len(config.layers)
    disk += _BYTES_PER_MATRIX * len(layers) + sum(map(len, source.text_files.values()))
    print(*notices.about_source(source, options, layers), *notices.about_costs(cost), sep="\n")
    print(
        f"Download: {gibibytes(download) if download else 'none'}. "
        f"Disk: {gibibytes(disk)} in {out}. Memory: about {gibibytes(_memory_bytes(config))}.",
        flush=True,
    )
    check_space({out: disk} | ({download_folder(): download} if download else {}))
    if args.dry_run and download:
        return

    source.fetch(options.nvfp4_convention)
    layers = calibrate(layers, source.weights)
    for line in notices.about_weights(source, layers):
        print(line)
    if args.dry_run:
        return

    with staged(out) as folder:
        _write_bundle(folder, source, options, layers)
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


def _check_options(source: Source, options: Options, layers: dict[str, Layer]) -> None:
    if options.scale_search:
        check_scale_search(layers.values())
    stored = (storage_of(source.weights, key).weight_format for key in source.weights.shapes)
    if options.nvfp4_convention and "nvfp4" not in stored:
        raise Error(
            "--nvfp4-convention says how to read NVFP4, and this checkpoint holds none. "
            "Leave it out."
        )


def _layer_errors(rounding: Rounding, weights: DerivedWeights) -> dict[str, float]:
    """A layer that is rounded in runs of rows gets the error of its worst run."""
    errors: dict[str, float] = {}
    for key, error in rounding.errors.items():
        name = weights.origin(key).replace(EMBEDDING, HEAD).removesuffix(".weight")
        errors[name] = max(error, errors.get(name, 0))
    return errors


def _write_bundle(folder: Path, source: Source, options: Options, layers: dict[str, Layer]) -> None:
    print("Tracing the graph.", flush=True)
    from export.qwen.graph import build_plan

    plan, derived = build_plan(source.config, options, layers)
    weights = DerivedWeights(source.weights, derived, plan.recipes)
    rounding = Rounding(options.scale_search)
    total = sum(map(math.prod, weights.shapes.values()))
    interval = 0.1 if sys.stderr.isatty() else 10  # Seconds. Keeps a log short.
    with tqdm(
        desc=PART, total=total, unit=" weights", unit_scale=True, mininterval=interval
    ) as bar:
        files = write_part(folder, PART, plan, weights, bar.update, rounding)
    formats = {name: str(layer.weight_format) for name, layer in layers.items()}
    if summary := write_report(folder, {PART: formats}, {PART: _layer_errors(rounding, weights)}):
        print(summary)
    for name, content in source.text_files.items():
        (folder / name).write_bytes(content)
    manifest = Manifest(
        format_version=FORMAT_VERSION,
        model=MODEL,
        source=source.origin,
        options=dataclasses.asdict(options),
        config={"max_positions": source.config.max_positions} | source.generation.for_manifest(),
        parts={PART: files},
        files={path.name: path.stat().st_size for path in sorted(folder.iterdir())},
    )
    write_manifest(folder, manifest)
