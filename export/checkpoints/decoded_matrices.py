"""Matrices in those of ComfyUI's formats that the kernels lack: MXFP8, INT8 and AWQ's INT4."""

from __future__ import annotations

import math
from abc import abstractmethod

import torch
from torch import Tensor

from export.checkpoints.comfy_marks import HEADER_MARKS, ComfyMarks
from export.checkpoints.stored_tensor import DAMAGED, INPUT_SCALES, ScaledMatrix
from export.checkpoints.tensor_files import TensorFiles
from thor_trt import formats
from thor_trt.contracts import Shape
from thor_trt.errors import Error

_ROTATED = "ConvRot, which rotates"
_TELLTALE_PARTS = {
    "weight_s_rel": _ROTATED,
    "weight_smooth_factor": "SVDQuant, which scales",
    "pre_quant_scale": "SmoothQuant or AWQ, which scales",
}


class DecodedMatrix(ScaledMatrix):
    """It has no codes that could carry over, so its storage counts as BF16."""

    _more_parts: tuple[str, ...] = ()

    def __init__(self, files: TensorFiles, key: str) -> None:
        names = ("weight_scale", "comfy_quant", *INPUT_SCALES, *self._more_parts)
        super().__init__(files, key, names)
        self._scales_shape = files.entries[self.parts["weight_scale"]].shape

    def check_type(self) -> None:
        self._check_parts()
        if not self._scales_fit():
            raise self._error(
                f"has a weight_scale of shape {list(self._scales_shape)}, which fits none of "
                "ComfyUI's MXFP8, INT8 and AWQ layouts. Use one of those, or the BF16 checkpoint."
            )

    def values(self, rows: slice = slice(None)) -> Tensor:
        values = self._decode(self._files.read_codes(self.key, rows), rows)
        if not values.isfinite().all():
            raise self._error(f"holds NaN or infinity. {DAMAGED}")
        return values

    def input_bound(self) -> None:
        """Any calibration was for a format that its activations will not have."""

    @abstractmethod
    def _scales_fit(self) -> bool: ...

    @abstractmethod
    def _decode(self, codes: Tensor, rows: slice) -> Tensor: ...


class Mxfp8Matrix(DecodedMatrix):
    _byte_parts = ("comfy_quant", "weight_scale")

    def _scales_fit(self) -> bool:
        rows, (blocks, rest) = self.shape[0], divmod(self.shape[1], formats.MXFP8_BLOCK)
        rows += -rows % formats.SCALE_TILE_ROWS
        blocks += -blocks % formats.SCALE_TILE_COLUMNS
        return not rest and self._scales_shape == (rows, blocks)

    def _decode(self, codes: Tensor, rows: slice) -> Tensor:
        swizzled = self._files.read_codes(self.parts["weight_scale"])
        blocks = self.shape[1] // formats.MXFP8_BLOCK
        scales = formats.unswizzle_scales(swizzled, self.shape[0], blocks)
        return formats.decode_mxfp8(codes, scales[rows])


class Int8Matrix(DecodedMatrix):
    def _scales_fit(self) -> bool:
        return math.prod(self._scales_shape) == 1 or self._scales_shape == (self.shape[0], 1)

    def _decode(self, codes: Tensor, rows: slice) -> Tensor:
        scales = self._scales("weight_scale").expand(self.shape[0])
        return codes.view(torch.int8) * scales[rows, None]


class AwqMatrix(DecodedMatrix):
    """Two codes in a byte. Each group of columns has a scale and an offset, as [groups, rows]."""

    _more_parts = ("weight_zeros",)

    def __init__(self, files: TensorFiles, key: str) -> None:
        super().__init__(files, key)
        self.shape = (self.shape[0], 2 * self.shape[1])

    def _scales_fit(self) -> bool:
        shape: Shape = self._files.entries[self.parts["weight_zeros"]].shape
        alike = shape == self._scales_shape and shape[1:] == self.shape[:1]
        return alike and all(shape) and self.shape[1] % shape[0] == 0

    def _decode(self, codes: Tensor, rows: slice) -> Tensor:
        scales, offsets = (
            self._files.read(self.parts[name]).T[rows, :, None].float()
            for name in ("weight_scale", "weight_zeros")
        )
        levels = formats.unpack_nibbles(codes).float() - 8
        return (levels.unflatten(1, (scales.shape[1], -1)) * scales + offsets).flatten(1)


def decoded_matrix(files: TensorFiles, key: str, marks: ComfyMarks) -> DecodedMatrix | None:
    """None if the matrix `key` is in none of these formats."""
    layer, dtype = key.rpartition(".")[0], files.entries[key].dtype
    scales = files.entries.get(f"{layer}.weight_scale")
    if dtype == "I8":
        refuse_changed_activations(files, key, marks)
        if scales:
            kind = AwqMatrix if f"{layer}.weight_zeros" in files.entries else Int8Matrix
            return kind(files, key)
    if dtype == "F8_E4M3" and scales and scales.dtype in ("F8_E8M0", "U8"):
        # ModelOpt's scales have the same shape in another order, and it may write that header too.
        by_modelopt = "modelopt" in files.metadata.get("quantization_config", "")
        in_header = HEADER_MARKS in files.metadata and not by_modelopt
        if in_header or f"{layer}.comfy_quant" in files.entries:
            return Mxfp8Matrix(files, key)
    return None


def refuse_changed_activations(files: TensorFiles, key: str, marks: ComfyMarks) -> None:
    """Rotated INT8 has the tensors of plain INT8, so only its mark tells them apart."""
    layer, mark = key.rpartition(".")[0], marks.of(key)
    methods = [x for part, x in _TELLTALE_PARTS.items() if f"{layer}.{part}" in files.entries]
    if "convrot" in mark or "convrot" in str(mark.get("format")):
        methods.append(_ROTATED)
    if methods:
        raise Error(
            f"{files.file_of(key)}: {key} is stored as I8 for {methods[0]} the activations at run "
            "time. The kernels do not. Use a plain INT8, MXFP8, FP8, NVFP4 or BF16 checkpoint."
        )
