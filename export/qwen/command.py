"""`python -m export qwen3-next`: check everything that can be checked, then write the bundle."""

from __future__ import annotations

import argparse
from collections.abc import Mapping
from pathlib import Path

from export.checkpoints.weights import Weights
from export.output.destination import check_destination, staged
from export.output.error_report import write_report
from export.output.finishing import build_or_advise, seal
from export.output.progress import announce_needs, write_with_bar
from export.output.replacing import check_replacement
from export.output.writer import borrow_shared
from export.qwen import drafter, notices
from export.qwen.config import EMBEDDING, HEAD
from export.qwen.costs import costs, drafter_costs, memory_bytes
from export.qwen.derived import Derived, DerivedWeights
from export.qwen.options import DRAFT_HEAD, Options, resolve_options
from export.qwen.precision import calibrate, choose_layers, own_precision
from export.qwen.source import Source, open_source
from export.rounding.matrices import Rounding
from export.rounding.precision import Layer, check_rounding_options
from export.surgery.plan import Plan
from thor_trt.models import given_sizes
from thor_trt.models.qwen import DECODER_KIND, DRAFTER, MODEL, PART

_GRAPH_BYTES_PER_LAYER = 1 << 16  # Nodes, global scales and padding. It is generous.
_BYTES_PER_MATRIX = 160  # Its global scale, and its lines in the report.


def run(args: argparse.Namespace) -> None:
    out: Path = args.out
    check_destination(out)
    source = open_source(args.model)
    if replaced := check_replacement(args, MODEL, source.origin):
        print(replaced)
    config = source.config
    sizes = given_sizes(MODEL, "build_options", vars(args))  # Bad ones are refused now.
    DECODER_KIND.profiles({"config": {"max_positions": config.max_positions}}, {}, **sizes)
    precision = source.needed_precision or own_precision(source.weights)
    options = resolve_options(args, precision, has_drafter=source.drafter is not None)
    drafter.check_options(config, options)
    layers = choose_layers(source.weights, options)
    draft_layers = drafter.choose_drafter_layers(source, options, layers)
    check_rounding_options(args, layers.values(), [source.weights])

    download, cost = source.download_bytes(), costs(config, options, layers)
    disk = cost.stored + _GRAPH_BYTES_PER_LAYER * len(config.layers)
    disk += _BYTES_PER_MATRIX * len(layers) + sum(map(len, source.text_files.values()))
    print(*notices.about_source(source, options, layers), *notices.about_costs(cost), sep="\n")
    if options.drafter:
        draft = drafter_costs(config, options, layers | draft_layers)
        disk += draft.stored + _GRAPH_BYTES_PER_LAYER + _BYTES_PER_MATRIX * len(draft_layers)
        print(notices.about_drafter(draft, draft_layers))
    announce_needs(out, download, disk, memory_bytes(config))
    if args.dry_run and download:
        return

    source.fetch(options.nvfp4_convention)
    layers = calibrate(layers, source.weights)
    for line in notices.about_weights(source, layers):
        print(line)
    if args.dry_run:
        return

    with staged(out) as folder:
        _write_bundle(args, folder, source, options, {PART: layers, DRAFTER: draft_layers})
    is_local = source.origin["kind"] in ("folder", "files")
    build_or_advise(args, "transformers", ["--model", args.model] if is_local else [])


def _layer_errors(rounding: Rounding, weights: DerivedWeights) -> dict[str, float]:
    """A layer that is rounded in runs of rows gets the error of its worst run."""
    errors: dict[str, float] = {}
    for key, error in rounding.errors.items():
        name = weights.origin(key).replace(EMBEDDING, HEAD).removesuffix(".weight")
        errors[name] = max(error, errors.get(name, 0))
    return errors


def _write_bundle(
    args: argparse.Namespace,
    folder: Path,
    source: Source,
    options: Options,
    layers: Mapping[str, Mapping[str, Layer]],
) -> None:
    """`layers` go by part."""
    print("Tracing the graph.", flush=True)
    from export.qwen.drafter_graph import build_drafter_plan
    from export.qwen.graph import build_plan

    files, errors = {}, {}

    def write(part: str, plan: Plan, derived: Mapping[str, Derived], stored: Weights) -> None:
        asked = {key for recipe in plan.recipes for key in recipe.keys}
        derived = {key: tensor for key, tensor in derived.items() if key in asked}
        weights, rounding = (
            DerivedWeights(stored, derived, plan.recipes),
            Rounding(options.scale_search),
        )
        files[part] = write_with_bar(folder, part, plan, weights, rounding)
        errors[part] = _layer_errors(rounding, weights)

    write(PART, *build_plan(source.config, options, layers[PART]), source.weights)
    if options.drafter:
        plan, derived = build_drafter_plan(
            source.config, options, {**layers[PART], **layers[DRAFTER]}
        )
        weights = drafter.drafter_weights(source, own_head=DRAFT_HEAD in layers[DRAFTER])
        write(DRAFTER, borrow_shared(plan, folder / files[PART]["onnx"]), derived, weights)
    formats = {
        part: {name: str(x.weight_format) for name, x in layers[part].items()} for part in files
    }
    if summary := write_report(folder, formats, errors, unranked=[DRAFTER]):
        print(summary)
    for name, content in source.text_files.items():
        (folder / name).write_bytes(content)
    config = {"max_positions": source.config.max_positions} | source.generation.for_manifest()
    seal(args, folder, MODEL, source.origin, options, config, files)
