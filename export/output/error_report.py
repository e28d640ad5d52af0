"""`quantisation.json`: what rounding cost each layer."""

from __future__ import annotations

import json
from collections.abc import Collection, Mapping
from pathlib import Path

REPORT_NAME = "quantisation.json"
REPORT_VERSION = 1

_WORST_SHOWN = 3


def write_report(
    folder: Path,
    formats: Mapping[str, Mapping[str, str]],
    errors: Mapping[str, Mapping[str, float]],
    unranked: Collection[str] = (),
) -> str | None:
    """Both go by part, then by layer. Returns a line on the worst, if any layer was rounded.

    That line leaves out the parts `unranked`, whose errors do not reach the result.
    """
    parts = {
        part: {
            layer: {"format": weight_format, "error": errors[part].get(layer)}
            for layer, weight_format in layers.items()
        }
        for part, layers in formats.items()
    }
    report = {"format_version": REPORT_VERSION, "parts": parts}
    (folder / REPORT_NAME).write_text(json.dumps(report, indent=1) + "\n")
    errors = {part: layers for part, layers in errors.items() if part not in unranked}
    ranked = sorted(
        ((error, f"{layer} of {part}") for part in errors for layer, error in errors[part].items()),
        reverse=True,
    )
    if not ranked:
        return None
    worst = ", ".join(f"{name} ({error:.4f})" for error, name in ranked[:_WORST_SHOWN])
    return (
        f"Relative weight error: median {ranked[len(ranked) // 2][0]:.4f}; worst {worst}. "
        f"{REPORT_NAME} lists every layer."
    )
