"""Show a bundle's parts, origin, engines and costs on Thor, or what an MP4 was made with."""

from __future__ import annotations

import argparse
import collections
import json
import re
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from thor_trt import command_line, models
from thor_trt.bundle.manifest import Manifest, read_manifest
from thor_trt.errors import Error, amount

_CHECK_FAILED = 1
_LONGEST_LIST = 8  # The text sums up longer ones; the JSON has them whole.


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "bundle", type=command_line.path, metavar="DIR|FILE.mp4", help="a bundle, or a video"
    )
    parser.add_argument("--json", action="store_true", help="print everything, as JSON")
    parser.add_argument("--check", action="store_true", help="read every file, to find damage")
    sizes = parser.add_argument_group("the size at which FLOPs and bytes are counted")
    for option in models.all_options("count_options"):
        option.add_to(sizes)


def run(args: argparse.Namespace) -> int:
    if args.bundle.suffix.lower() == ".mp4" and not args.bundle.is_dir():
        return _show_video(args)
    manifest = read_manifest(args.bundle)
    if args.check and not _is_whole(args.bundle, manifest):
        return _CHECK_FAILED
    parts = {
        name: {
            **files,
            "bytes": sum(manifest["files"][file] for file in (files["onnx"], files["data"])),
            **_graph(manifest, name, args),
            "engine": _engine(args.bundle, manifest, name),
        }
        for name, files in manifest["parts"].items()
    }
    report = {**manifest, "parts": parts, "bytes": sum(manifest["files"].values())}
    print(json.dumps(report, indent=2) if args.json else "\n".join(_lines(report)))
    return 0


def _show_video(args: argparse.Namespace) -> int:
    from thor_trt.video.settings import read_settings

    sizes = [x.flag for x in models.all_options("count_options") if vars(args)[x.name] is not None]
    if flags := ["--check"] * args.check + sizes:
        raise Error(f"{flags[0]} is for a bundle, and {args.bundle} is a video. Leave it out.")
    settings = read_settings(args.bundle)
    lines = [
        _row(key, _brief(value))
        for key, value in settings.items()
        if key != "model" and value not in (None, [])
    ]
    lines += ["", "model", *(_row(_brief(key), _brief(x)) for key, x in settings["model"].items())]
    print(json.dumps(settings, indent=2) if args.json else "\n".join(["settings", *lines]))
    return 0


def _is_whole(folder: Path, manifest: Manifest) -> bool:
    from thor_trt.bundle import integrity

    if "checksums" not in manifest:
        raise Error(f"{folder} was exported by 0.1.0, which kept no checksums. Export it again.")
    try:
        integrity.check(folder, manifest, again=True)
    except Error as damage:
        print(f"error: {damage}", file=sys.stderr)
        return False
    print(f"All {len(manifest['files'])} files match their checksums.", file=sys.stderr)
    return True


def _graph(manifest: Manifest, part: str, args: argparse.Namespace) -> dict[str, Any]:
    from thor_trt.bundle.onnx_files import damaged, ports, read_model
    from thor_trt.contracts import DOMAIN
    from thor_trt.costs.report import summarise
    from thor_trt.costs.steps import steps

    path = args.bundle / manifest["parts"][part]["onnx"]
    model = read_model(path)
    counted = steps(manifest, part, model, vars(args))
    graph = model.graph
    plugins = collections.Counter(node.op_type for node in graph.node if node.domain == DOMAIN)
    try:
        costs = [summarise(model, step) for step in counted if plugins]
    except (ArithmeticError, LookupError, ValueError) as error:
        raise damaged(path, f"a plugin's inputs break its contract ({error})") from error
    sides = {"inputs": ports(graph.input), "outputs": ports(graph.output)}
    return {
        "nodes": len(graph.node),
        "plugins": dict(plugins.most_common()),
        **{
            side: {name: {"type": x.dtype.name, "shape": x.shape} for name, x in found.items()}
            for side, found in sides.items()
        },
        "costs": costs,
    }


def _engine(folder: Path, manifest: Manifest, part: str) -> dict[str, Any] | None:
    from thor_trt.runtime.trt import records

    paths = records.PartPaths.of(folder, manifest, part)
    if not paths.engine.exists():
        return None
    try:
        record = records.read(paths)
    except records.Stale as stale:
        return {"problem": str(stale)}
    return {
        "bytes": paths.engine.stat().st_size,
        "embeds_weights": record.embeds_weights,
        "machine": record.machine,
        "profiles": [profile.label for profile in record.profiles],
    }


def _lines(report: Mapping[str, Any]) -> Iterator[str]:
    from thor_trt.costs.report import table

    yield f"{report['model']}, {amount(report['bytes'])}, format version {report['format_version']}"
    for section in ("source", "options", "config"):
        yield f"\n{section}"
        yield from (_row(key, _brief(value)) for key, value in report[section].items())
    for name, part in report["parts"].items():
        yield f"\n{name}: {amount(part['bytes'])}, {part['nodes']} nodes"
        plugins = ", ".join(f"{count} {op}" for op, count in part["plugins"].items())
        yield _row("plugins", plugins or "none")
        for side in ("input", "output"):
            yield from (_row(side, port) for port in _ports(part[f"{side}s"]))
        yield from (_row("engine", line) for line in _engine_lines(part["engine"]))
        for costs in part["costs"]:
            yield _row("counted for Thor", costs["label"])
            yield from (f"    {line}" for line in table(costs))


def _engine_lines(engine: Mapping[str, Any] | None) -> list[str]:
    if engine is None or "problem" in engine:
        return [" ".join(engine["problem"].split()) if engine else "not built"]
    weights = "its weights inside" if engine["embeds_weights"] else "weights from the bundle"
    summary = f"{amount(engine['bytes'])}, with {weights} {_brief(engine['machine'])}"
    return [summary, *(f"for {label}" for label in engine["profiles"])]


def _ports(ports: Mapping[str, Any]) -> Iterator[str]:
    """Those that differ only in a number, as caches do, share a line."""
    families = collections.defaultdict(list)
    for name, port in ports.items():
        line = f"{name} {port['type']} [{', '.join(map(str, port['shape']))}]"
        families[re.sub(r"\d+", "", name)].append(line)
    for first, *others in families.values():
        yield f"{first}, and {len(others)} more" if others else first


def _brief(value: Any) -> str:
    if isinstance(value, dict):
        short = len(value) <= _LONGEST_LIST
        pairs = ", ".join(f"{_brief(key)} {_brief(x)}" for key, x in value.items() if x is not None)
        return f"({pairs})" if short else _brief(value.get("_class_name", f"{len(value)} entries"))
    if isinstance(value, list):
        short = len(value) <= _LONGEST_LIST
        return f"[{', '.join(map(_brief, value))}]" if short else f"{len(value)} entries"
    return value if isinstance(value, str) and value.isprintable() else json.dumps(value)


def _row(key: str, value: str) -> str:
    return f"  {key:<20} {value}"
