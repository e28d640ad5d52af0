"""`python -m export wan22`: check everything that can be checked, then write the bundle."""

from __future__ import annotations

import argparse
import dataclasses
import math
import shlex
import sys
from pathlib import Path
from typing import Any

import onnx
from tqdm import tqdm

from engines import cli as engines
from engines.graph import check_volumes, declared_inputs
from engines.profiles import wan_profiles
from export.destination import check_destination, check_space, gibibytes, staged
from export.plan import Plan
from export.repository import download_folder
from export.wan.config import check_kernel_limits
from export.wan.options import Options
from export.wan.source import Source, open_source
from export.writer import write_part
from thor_trt.bundle import FORMAT_VERSION, Manifest, PartFiles, write_manifest
from thor_trt.errors import Error

TEXT_TOKENS = 512  # Wan's pipelines pad every prompt to this length.

_BYTES_PER_WEIGHT = {"nvfp4": 9 / 16, "fp8": 1, "bf16": 2}
_GRAPH_BYTES = 1 << 20  # A part's RoPE tables, and...
_GRAPH_BYTES_PER_BLOCK = 1 << 16  # ...its nodes and padding. Both are generous.
_LIBRARY_MEMORY = 1 << 30
_A14B_HEADS = 40


def run(args: argparse.Namespace, options: Options) -> None:
    out: Path = args.out
    check_destination(out)
    source = open_source(args.model[0] if args.model else None)
    if options.plugins:
        for name, part in source.parts.items():
            check_kernel_limits(part.config, options.precision, name)
    wan_profiles(_runtime_config(source), {}, args.size, args.frames)  # Refuses bad values now.

    download, disk = source.download_bytes(), bundle_bytes(source, options)
    if not download:
        source.fetch()
    _describe(source, options)
    print(
        f"Download: {gibibytes(download) if download else 'none'}. "
        f"Disk: {gibibytes(disk)} in {out}. Memory: about {gibibytes(_memory_bytes(source))}.",
        flush=True,
    )
    check_space({out: disk} | ({download_folder(): download} if download else {}))
    if args.dry_run:
        return

    source.fetch()
    _check_gates(source, options)
    plans = _trace(source, options)
    if args.size or args.frames or (not args.no_build and engines.can_build()):
        for plan in plans.values():
            _check_sizes(plan, source, args)
    with staged(out) as folder:
        _write_bundle(folder, source, options, plans)
    print(f"Wrote {out}.")
    if not args.no_build and engines.can_build():
        engines.build_from_args(out, args)
    else:
        model = ["--model", args.model[0]] if source.origin["kind"] == "folder" else []
        print("To compare it with diffusers:")
        print(f"  {shlex.join(['python', '-m', 'export', 'verify', str(out), *model])}")
        print(f"To build its engines, on Thor:\n  {engines.build_command(out, args)}")


def bundle_bytes(source: Source, options: Options) -> int:
    """A close upper bound that needs only the configs, so that it precedes any download."""
    total = 0.0
    for part in source.parts.values():
        total += _GRAPH_BYTES + _GRAPH_BYTES_PER_BLOCK * part.config["num_layers"]
        for key, shape in part.weights.shapes.items():
            if key.startswith("blocks."):
                size = _BYTES_PER_WEIGHT[options.precision] if len(shape) == 2 else 4
            else:
                fp32 = "time_embedder" in key or ("time_proj" in key and options.plugins)
                size = 4 if fp32 or len(shape) != 2 else 2
            total += math.prod(shape) * size
    return math.ceil(total)


def _memory_bytes(source: Source) -> int:
    """The libraries, and the largest block matrix in FP32 with two sets of codes."""
    largest = max(
        math.prod(shape)
        for part in source.parts.values()
        for key, shape in part.weights.shapes.items()
        if key.startswith("blocks.")
    )
    return _LIBRARY_MEMORY + largest * 6


def _describe(source: Source, options: Options) -> None:
    print(
        f"Parts: {', '.join(source.parts)}. Linear layers: {options.precision}. "
        f"Attention: {options.attention}, sparsity {options.sparsity:g}."
    )
    narrow = any(part.config["num_attention_heads"] < _A14B_HEADS for part in source.parts.values())
    if options.precision == "nvfp4" and narrow and source.origin["kind"] != "miniature":
        print("Note: NVFP4 suits the 14B models. On a smaller one, fp8 is markedly more accurate.")
    if options.sparsity:
        print("Note: sparsity changes the output. It suits weights that were trained for it.")


def _runtime_config(source: Source) -> dict[str, Any]:
    return {
        "vae_stride": list(source.vae_stride),
        "patch": next(iter(source.parts.values())).config["patch_size"],
        "per_frame_timestep": source.per_frame_timestep,
        "text_tokens": TEXT_TOKENS,
    }


def _check_gates(source: Source, options: Options) -> None:
    for name, part in source.parts.items():
        if options.attention == "vsa" and not part.has_gate:
            print(f"Note: {name} has no to_gate_compress, so VSA's coarse branch is left out.")
        if options.attention != "vsa" and part.has_gate:
            raise Error(f"{name} was trained with VSA and has its gates. Use --attention vsa.")


def _trace(source: Source, options: Options) -> dict[str, Plan]:
    print("Tracing the graph.", flush=True)
    from export.wan.graph import build_plan

    return {
        name: build_plan(
            part.config,
            precision=options.precision,
            attention=options.attention,
            per_frame_timestep=source.per_frame_timestep,
            plugins=options.plugins,
            has_gate=part.has_gate,
        )
        for name, part in source.parts.items()
    }


def _check_sizes(plan: Plan, source: Source, args: argparse.Namespace) -> None:
    """Refuses now the sizes that the engine build would refuse."""
    model = onnx.ModelProto()
    model.CopyFrom(plan.model)
    for tensor in model.graph.initializer:
        if not tensor.raw_data:
            tensor.data_location = onnx.TensorProto.EXTERNAL
    inputs = declared_inputs(model)
    for profile in wan_profiles(_runtime_config(source), inputs, args.size, args.frames):
        check_volumes(model, profile.largest, profile.label)


def _write_bundle(folder: Path, source: Source, options: Options, plans: dict[str, Plan]) -> None:
    parts: dict[str, PartFiles] = {}
    for name, part in source.parts.items():
        total = sum(map(math.prod, part.weights.shapes.values()))
        interval = 0.1 if sys.stderr.isatty() else 10  # Seconds. Keeps a log short.
        with tqdm(
            desc=name, total=total, unit=" weights", unit_scale=True, mininterval=interval
        ) as bar:
            parts[name] = write_part(folder, name, plans[name], part.weights, bar.update)
    manifest = Manifest(
        format_version=FORMAT_VERSION,
        model="wan22",
        source=source.origin,
        options=dataclasses.asdict(options),
        config=_runtime_config(source),
        parts=parts,
        files={path.name: path.stat().st_size for path in sorted(folder.iterdir())},
    )
    write_manifest(folder, manifest)
