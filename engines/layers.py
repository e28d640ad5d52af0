"""Proof, from the engine inspector's report, that the plugins are in an engine."""

from __future__ import annotations

import json
import re
from collections.abc import Collection

from thor_trt.errors import Error


def require_plugin_layers(report: str, node_names: Collection[str]) -> None:
    """A plugin is a "PluginV3" layer, or a "custom_layer" if the graph compiler took it in."""
    found = set()
    for layer in json.loads(report).get("Layers", ()):
        if isinstance(layer, dict) and re.search("plugin|custom", layer["LayerType"], re.I):
            # TensorRT adds suffixes such as " [profile 1]" and "_myl0_3" to the node's name.
            found.add(re.sub(r"( \[profile \d+\]|_myl\d+(_\d+)?)+$", "", layer["Name"]))
            found.update(re.findall(r"\[ONNX Layer: (.*?)\]", layer.get("Metadata", "")))
    missing = [name for name in node_names if name not in found]
    if missing:
        raise Error(
            f"{len(missing)} of {len(node_names)} plugin nodes did not become plugin layers, "
            f"such as {missing[0]!r}. To see what they became, add --dumpLayerInfo to the "
            "trtexec command that --dry-run prints."
        )
