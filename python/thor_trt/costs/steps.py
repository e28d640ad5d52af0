"""The calls of a bundle's graphs that are counted, from a video's size or a context's length."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import onnx

from thor_trt import models
from thor_trt.bundle.manifest import Manifest
from thor_trt.bundle.onnx_files import declared_inputs
from thor_trt.models.description import Step


def steps(
    manifest: Manifest, part: str, model: onnx.ModelProto, values: Mapping[str, Any]
) -> list[Step]:
    """`values` has the `count_options` by name. Any left out is the bundle's own."""
    sizes = models.given_sizes(manifest["model"], "count_options", values)
    return models.kind_of(manifest, part).steps(manifest, declared_inputs(model), **sizes)
