"""A step's costs as `thor-trt inspect` gives them: as JSON, and as a table."""

from __future__ import annotations

import collections
import dataclasses
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import onnx

from thor_trt.costs.calls import plugin_calls
from thor_trt.costs.traffic import Cost, cost_of
from thor_trt.models.description import Step

_BLOCK = re.compile(r"\b(?:blocks|layers)\.(\d+)\.")
_FIRST_INDEX = re.compile(r"\.\d+(?=\.|$)")
_FIELDS = [field.name for field in dataclasses.fields(Cost)]


def summarise(model: onnx.ModelProto, step: Step) -> dict[str, Any]:
    calls = plugin_calls(model, step.inputs, step.kept_blocks)
    costs = {name: cost_of(call) for name, call in calls.items()}
    places = {name: match[1] for name in calls if (match := _BLOCK.search(name))}
    summary: dict[str, Any] = {
        "label": step.label,
        "nodes": [
            {"name": name, "op": type(calls[name].op).__name__, **dataclasses.asdict(cost)}
            for name, cost in costs.items()
        ],
        "total": dataclasses.asdict(sum(costs.values(), Cost())),
        "block": None,
    }
    if places:
        count, blocks = len(set(places.values())), sum(map(costs.__getitem__, places), Cost())
        # A block's last output is the token stream, but the drafter's has only the last token.
        width = calls[list(places)[-1]].shapes["y"][-1:]
        streams = (x for x in map(calls.__getitem__, places) if x.shapes.get("y", ())[-1:] == width)
        unit = max(call.bytes("y") for call in streams)
        summary["block"] = {
            "count": count,
            **{field: getattr(blocks, field) // count for field in _FIELDS},
            "unit_bytes": unit,
            "units": round(blocks.activation_bytes / count / unit, 2),
        }
    return summary


def table(summary: Mapping[str, Any]) -> Iterator[str]:
    """Nodes that differ only in their block share a line, with their mean."""
    block, families = summary["block"], collections.defaultdict(list)
    for node in summary["nodes"]:
        families[_FIRST_INDEX.sub(".*", node["name"], count=1), node["op"]].append(node)

    def row(name: str, op: str, count: int, costs: Sequence[Mapping[str, Any]]) -> list[str]:
        means = [sum(cost[field] for cost in costs) / len(costs) for field in _FIELDS]
        units = f"{means[1] / block['unit_bytes']:.2f}" if block else ""
        sizes = (_scaled(mean, "B") if mean else "-" for mean in means[1:])
        return [name, op, str(count), _scaled(means[0], "FLOP"), *sizes, units]

    rows = [
        [
            "node",
            "plugin",
            "count",
            "products",
            "activations",
            "weights",
            "state",
            "U" * bool(block),
        ]
    ]
    rows += [row(name, op, len(nodes), nodes) for (name, op), nodes in families.items()]
    if block:
        rows.append(row("a block", "", block["count"], [block]))
    rows.append(row("all plugins", "", 1, [summary["total"]]))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for cells in rows:
        columns = enumerate(zip(cells, widths, strict=True))
        yield "  ".join(x.ljust(n) if i < 2 else x.rjust(n) for i, (x, n) in columns).rstrip()
    if block:
        unit = _scaled(block["unit_bytes"], "B")
        yield f"U counts the activations in BF16 [tokens, width] tensors, of {unit} each."


def _scaled(value: float, unit: str) -> str:
    for prefix in ("", "k", "M", "G", "T"):
        if value < 999.5:
            return f"{value:.3g} {prefix}{unit}"
        value /= 1000
    return f"{value:.3g} P{unit}"
