"""`python -m export wan22`: check everything that can be checked, then write the bundle."""

from __future__ import annotations

import argparse
import dataclasses
import itertools
import math
import shlex
from pathlib import Path
from typing import Any

from engines import cli as engines
from engines.graph import check_volumes, declared_inputs
from engines.profiles import wan_profiles
from export.destination import check_destination, staged
from export.error_report import write_report
from export.plan import Plan
from export.precision import BYTES_PER_WEIGHT, Layer, check_holds_nvfp4, check_scale_search
from export.progress import announce_needs, write_with_bar
from export.rounding import Rounding
from export.wan import loras, notices
from export.wan.base_parts import (
    base_bytes,
    base_plans,
    pipeline_config,
    vae_inputs,
    write_tokenizer,
)
from export.wan.limits import check_kernel_limits, check_text_kernel_limits
from export.wan.opening import open_source
from export.wan.options import Options, follow_checkpoint
from export.wan.part import Part
from export.wan.precision import calibrate, choose_layers, own_precision
from export.wan.source import Source
from export.wan.text_graph import TEXT_TOKENS
from thor_trt.bundle import FORMAT_VERSION, TEXT_ENCODER, Manifest, write_manifest
from thor_trt.presets import PRESETS

_GRAPH_BYTES = 1 << 20  # A part's RoPE tables, and...
_GRAPH_BYTES_PER_BLOCK = 1 << 16  # ...its nodes and padding. Both are generous.

Layers = dict[str, Layer]


def run(args: argparse.Namespace, options: Options) -> None:
    out: Path = args.out
    check_destination(out)
    requests = loras.requested(args)
    source = loras.merge(open_source(args.model, args.base), requests)
    own = own_precision(*(part.weights for part in source.parts.values()))
    has_gate = any(part.has_gate for part in source.parts.values())
    options = follow_checkpoint(options, args, own, source.preset, has_gate)
    source.prepare(options)
    layers = {name: choose_layers(part.weights, options) for name, part in source.parts.items()}
    _check_options(source, options, layers, args)

    lines = list(notices.about_source(source, options, has_gate))
    for name, part in source.parts.items():
        lines += notices.about_part(name, part, layers[name], options)
    print(*lines, sep="\n")
    download = source.download_bytes()
    announce_needs(out, download, bundle_bytes(source, options), _memory_bytes(source))
    builds = not args.no_build and engines.can_build()
    if args.size or args.frames or builds:
        _check_volumes(source, options, args)
    if args.dry_run and download:
        return

    source.fetch()
    for name, part in source.parts.items():
        layers[name] = calibrate(layers[name], part.weights)
        for line in notices.about_weights(name, part, layers[name]):
            print(line)
        if (survival := loras.check_survival(name, part, layers[name])) is not None:
            print(f"{survival:.0%} of the LoRAs' change to {name} survives its quantisation.")
    if args.dry_run:
        return

    if requests:
        source.origin["loras"] = loras.records(requests)
    with staged(out) as folder:
        _write_bundle(folder, source, options, layers)
    print(f"Wrote {out}.")
    if builds:
        engines.build_from_args(out, args)
    else:
        words = ["python", "-m", "export", "verify", str(out)]
        for model in args.model if source.origin["kind"] != "hub" else ():
            words += ["--model", model]
        if source.origin.get("base", {}).get("kind") == "folder":
            words += ["--base", args.base or source.origin["base"]["name"]]
        words += [word for request in requests for word in ("--lora", request.file)]
        print(f"To compare it with diffusers:\n  {shlex.join(words)}")
        print(f"To build its engines, on Thor:\n  {engines.build_command(out, args)}")


def bundle_bytes(source: Source, options: Options) -> int:
    """A close upper bound that needs only the headers, so that it precedes any download."""
    total = float(base_bytes(source, options.plugins))
    for part in source.parts.values():
        total += _GRAPH_BYTES + _GRAPH_BYTES_PER_BLOCK * part.config["num_layers"]
        layers = choose_layers(part.weights, options)
        for key, shape in part.weights.shapes.items():
            if layer := layers.get(key.removesuffix(".weight")):
                size = BYTES_PER_WEIGHT[layer.weight_format] + 4 * layer.per_row / shape[1]
            else:
                fp32 = "time_embedder" in key or ("time_proj" in key and options.plugins)
                size = 4 if fp32 or len(shape) != 2 else 2
            total += math.prod(shape) * size
    return math.ceil(total)


def _memory_bytes(source: Source) -> int:
    """The largest block matrix in FP32 with its codes and a LoRA's copies."""
    largest = max(
        math.prod(shape)
        for part in source.parts.values()
        for key, shape in part.weights.shapes.items()
        if key.startswith("blocks.")
    )
    return largest * (22 if source.lora_files else 6)


def _check_options(
    source: Source, options: Options, layers: dict[str, Layers], args: argparse.Namespace
) -> None:
    if options.plugins:
        for name, part in source.parts.items():
            check_kernel_limits(part.config, options.precision, name)
        if source.base:
            check_text_kernel_limits(source.base.text_encoder.config)
    wan_profiles(_runtime_config(source, options), {}, args.size, args.frames)  # Refuses bad ones.
    if options.scale_search:
        check_scale_search(layer for part in layers.values() for layer in part.values())
    if options.nvfp4_convention:
        check_holds_nvfp4(*(part.weights for part in source.parts.values()))


def _check_volumes(source: Source, options: Options, args: argparse.Namespace) -> None:
    """Refuses now the sizes that the engine build would refuse. One block shows them all."""
    config = _runtime_config(source, options)
    plans = base_plans(source, options.plugins)
    vae = [plans[name][0].outline() for name in plans if name != TEXT_ENCODER]
    for part in source.parts.values():
        one_block = dataclasses.replace(part, config=part.config | {"num_layers": 1})
        model = _plan(one_block, source, options, None).outline()
        profiles = wan_profiles(config, declared_inputs(model), args.size, args.frames)
        for profile in profiles:
            check_volumes(model, profile.largest, profile.label)
    for profile, model in itertools.product(profiles, vae):
        shapes = vae_inputs(model, *profile.largest["hidden_states"][3:])
        check_volumes(model, shapes, f"{profile.label}, in {model.graph.name}")


def _runtime_config(source: Source, options: Options) -> dict[str, Any]:
    return {
        "vae_stride": list(source.vae_stride),
        "patch": next(iter(source.parts.values())).config["patch_size"],
        "per_frame_timestep": source.per_frame_timestep,
        "text_tokens": TEXT_TOKENS,
        "preset": dataclasses.asdict(PRESETS[options.preset]) if options.preset else None,
        **pipeline_config(source),
    }


def _plan(part: Part, source: Source, options: Options, layers: Layers | None) -> Plan:
    from export.wan.graph import build_plan

    return build_plan(
        part.config,
        precision=options.precision,
        attention=options.attention,
        per_frame_timestep=source.per_frame_timestep,
        plugins=options.plugins,
        has_gate=part.has_gate,
        layers=layers,
    )


def _write_bundle(
    folder: Path, source: Source, options: Options, layers: dict[str, Layers]
) -> None:
    # These need no tracing, so a fault in their weights shows at once.
    write_tokenizer(folder, source)
    base_parts = {
        name: write_with_bar(folder, name, plan, weights, Rounding())
        for name, (plan, weights) in base_plans(source, options.plugins).items()
    }
    print("Tracing the transformer.", flush=True)
    parts, formats, errors = {}, {}, {}
    for name, part in source.parts.items():
        plan, rounding = _plan(part, source, options, layers[name]), Rounding(options.scale_search)
        parts[name] = write_with_bar(folder, name, plan, part.weights, rounding)
        formats[name] = {key: str(layer.weight_format) for key, layer in layers[name].items()}
        errors[name] = {key.removesuffix(".weight"): x for key, x in rounding.errors.items()}
    if summary := write_report(folder, formats, errors):
        print(summary)
    manifest = Manifest(
        format_version=FORMAT_VERSION,
        model="wan22",
        source=source.origin,
        options=dataclasses.asdict(options),
        config=_runtime_config(source, options),
        parts=parts | base_parts,
        files={path.name: path.stat().st_size for path in sorted(folder.iterdir())},
    )
    write_manifest(folder, manifest)
