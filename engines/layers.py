"""Which plugin nodes the engine inspector's report shows as plugin layers."""

from __future__ import annotations

import json
import re
from collections.abc import Collection


def unlisted(report: str, node_names: Collection[str]) -> list[str]:
    """NVIDIA does not document the report, so one that cannot be understood lists nothing."""
    try:
        found = {name for layer in json.loads(report)["Layers"] for name in _plugin_nodes(layer)}
    except (ValueError, LookupError, TypeError):
        found = set()
    return [name for name in node_names if name not in found]


def _plugin_nodes(layer: dict[str, str]) -> list[str]:
    """A plugin is a "PluginV3" layer, or a "custom_layer" if the graph compiler took it in."""
    if "LayerType" not in layer or not re.search("plugin|custom", layer["LayerType"], re.I):
        return []
    # TensorRT adds suffixes such as " [profile 1]" and "_myl0_3" to the node's name.
    name = re.sub(r"( \[profile \d+\]|_myl\d+(_\d+)?)+$", "", layer["Name"])
    return [name, *re.findall(r"\[ONNX Layer: (.*?)\]", layer.get("Metadata", ""))]
