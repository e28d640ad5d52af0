"""The quantised layers whose makers left their activations unquantised."""

from __future__ import annotations

import json
from typing import Any

from export.checkpoints.stored_tensor import DAMAGED, INPUT_SCALES, StoredTensor
from export.checkpoints.stored_weights import StoredWeights
from thor_trt.errors import Error

_CALIBRATION = {*INPUT_SCALES, "input_global_scale", "input_absmax"}
_HEADER_MARKS = "_quantization_metadata"
_FULL_PRECISION = "full_precision_matrix_mult"


def weight_only_nvfp4(weights: StoredWeights) -> set[str]:
    """The matrices' names. ModelOpt and compressed-tensors store a scale for quantised inputs.

    ComfyUI and LightX2V quantise them even without one.
    """
    metadata = weights.files.metadata
    writer = json.dumps(weights.quantization_config) + metadata.get("quantization_config", "")
    by_comfyui = _HEADER_MARKS in metadata and "modelopt" not in writer

    def stores_its_scale(x: StoredTensor) -> bool:
        by_modelopt = "weight_scale_2" in x.parts and not (by_comfyui or "comfy_quant" in x.parts)
        return by_modelopt or x.key.endswith("weight_packed")

    return {
        name
        for name, x in _quantised(weights).items()
        if x.storage.weight_format == "nvfp4"
        and stores_its_scale(x)
        and _CALIBRATION.isdisjoint(x.parts)
    }


def marked_full_precision(weights: StoredWeights) -> set[str]:
    """The matrices that ComfyUI decodes before it multiplies.

    A mark is in the header or in a tensor. The latter shows only once the files are downloaded.
    """
    files, found = weights.files, set()
    downloaded = not files.download_bytes()
    listed = _marks(files.metadata.get(_HEADER_MARKS, "{}"), files.where).get("layers", {})
    for name, tensor in _quantised(weights).items():
        words = tensor.key.split(".")[:-1]  # The header may leave out the keys' prefix.
        marks = [listed.get(".".join(words[start:])) for start in range(len(words))]
        if downloaded and (key := tensor.parts.get("comfy_quant")):
            marks.append(_marks(files.read_bytes(key).tobytes(), f"{key} of {files.where}"))
        if any(isinstance(mark, dict) and mark.get(_FULL_PRECISION) for mark in marks):
            found.add(name)
    return found


def _quantised(weights: StoredWeights) -> dict[str, StoredTensor]:
    return {
        name: x
        for name, x in weights.tensors.items()
        if isinstance(x, StoredTensor) and x.storage.weight_format != "bf16"
    }


def _marks(text: str | bytes, where: str) -> dict[str, Any]:
    try:
        return dict(json.loads(text))
    except (ValueError, TypeError):
        raise Error(f"ComfyUI's marks in {where} are not a JSON object. {DAMAGED}") from None
