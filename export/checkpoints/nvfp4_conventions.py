"""Which writer's NVFP4 a checkpoint holds. Shapes cannot tell, and a wrong guess is silent."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from export.checkpoints.nvfp4_matrix import Nvfp4Layout, Nvfp4Matrix
from export.checkpoints.tensor_files import TensorFiles
from thor_trt import formats
from thor_trt.errors import Error

CONVENTIONS = {
    "modelopt": Nvfp4Layout(high_nibble_first=False, swizzled=False),
    "modelopt-swizzled": Nvfp4Layout(high_nibble_first=False, swizzled=True),
    "lightx2v": Nvfp4Layout(high_nibble_first=False, swizzled=True),
    "comfyui": Nvfp4Layout(high_nibble_first=True, swizzled=True),
    "compressed-tensors": Nvfp4Layout(high_nibble_first=False, swizzled=False),
}

_SAMPLED_LAYERS = 4
_CLEAR_EVIDENCE = 6.0  # Standard deviations.
_ORDERS = {False: "row-major", True: "swizzled"}


def detect_convention(
    files: TensorFiles, tensors: Sequence[Nvfp4Matrix], config: Mapping[str, Any]
) -> tuple[str, str]:
    """The convention of the NVFP4 `tensors`, and why. `config` is any `quantization_config`."""
    ask = f"Name its writer with --nvfp4-convention: {', '.join(CONVENTIONS)}."
    # ModelOpt can write ComfyUI's marker too, and keeps its own nibble order when it does.
    by_modelopt = "modelopt" in json.dumps(config) + files.metadata.get("quantization_config", "")
    marked = "_quantization_metadata" in files.metadata
    claims = {_claim(tensor, by_modelopt, marked) for tensor in tensors}
    if len(claims) > 1:
        reasons = " and ".join(sorted(reason for _, reason in claims))
        raise Error(f"{files.where} mixes kinds of NVFP4: {reasons}. {ask}")
    ((name, reason),) = claims
    swizzled = _look_swizzled(files, tensors)
    seen = "" if swizzled is None else f", and its block scales fit the codes {_ORDERS[swizzled]}"
    if name == "modelopt" and swizzled:
        name = "modelopt-swizzled"
    elif name == "modelopt" and swizzled is None and "quantization_config" in files.metadata:
        name = None  # It writes that entry when it reworks a file, which may swizzle it.
    elif name is None and swizzled is False:
        name = "modelopt"
    if name is None or swizzled not in (None, CONVENTIONS[name].swizzled):
        raise Error(f"cannot tell how {files.where} stores NVFP4: {reason}{seen}. {ask}")
    return name, reason + seen


def _claim(tensor: Nvfp4Matrix, by_modelopt: bool, marked: bool) -> tuple[str | None, str]:
    if tensor.key.endswith("weight_packed"):
        return "compressed-tensors", "it has weight_packed"
    if "weight_scale_2" not in tensor.parts:
        return "lightx2v", "it has weight with weight_global_scale or alpha"
    if "comfy_quant" in tensor.parts:
        return "comfyui", "it has comfy_quant markers"
    if by_modelopt:
        return "modelopt", "its quantization_config names ModelOpt"
    if marked:
        return "comfyui", "its header has _quantization_metadata and does not name ModelOpt"
    return None, "it has weight_scale_2 and no writer's mark"


def _look_swizzled(files: TensorFiles, tensors: Sequence[Nvfp4Matrix]) -> bool | None:
    """A large scale means an outlier in the block, and so small codes for its other weights.

    That correlation vanishes when the scales are read in the wrong order. None: it is unclear.
    """
    for tensor in tensors:
        if tensor.may_be(True) != tensor.may_be(False):
            return tensor.may_be(True)
    evidence = {False: 0.0, True: 0.0}
    sample = [x for x in tensors[:: -(-len(tensors) // _SAMPLED_LAYERS)] if not x.is_zero()]
    for tensor in sample:
        codes = files.read(tensor.key, slice(formats.SCALE_TILE_ROWS))
        sizes = formats.decode_e2m1(formats.unpack_nibbles(codes)).abs()
        sizes = sizes.view(len(codes), -1, formats.NVFP4_BLOCK).mean(2)
        for swizzled in evidence:
            scales = tensor.block_scales(swizzled)[: len(codes)].float()  # Bytes are logarithms.
            evidence[swizzled] -= _correlation_in_deviations(scales, sizes) / len(sample) ** 0.5
    best = max(evidence, key=evidence.__getitem__)
    return best if evidence[best] > max(_CLEAR_EVIDENCE, 3 * evidence[not best]) else None


def _correlation_in_deviations(a: torch.Tensor, b: torch.Tensor) -> float:
    """Without the means of rows and columns, which a wrong order partly keeps."""
    a, b = (x - x.mean(0) - x.mean(1, keepdim=True) + x.mean() for x in (a, b))
    return float(torch.cosine_similarity(a.flatten(), b.flatten(), dim=0)) * a.numel() ** 0.5
