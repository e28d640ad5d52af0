"""comfy-kitchen's MXFP8, INT8, AWQ and rotated 4-bit layouts."""

from __future__ import annotations

import functools
import math
from abc import abstractmethod
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from export.checkpoints.comfy_marks import HEADER_MARKS
from export.checkpoints.decoded.matrix import DecodedMatrix
from export.checkpoints.stored_tensor import INPUT_SCALES
from export.checkpoints.tensor_files import TensorFiles
from thor_trt import formats
from thor_trt.contracts import Shape
from thor_trt.errors import Error

Marks = Callable[[str], dict[str, Any]]  # A matrix's, by its key. It may download the files.

_HADAMARD_4 = 1 - 2 * torch.eye(4).flip(0)
_USUAL_ROTATION = 256


class _ComfyMatrix(DecodedMatrix):
    _own_parts: tuple[str, ...] = ("weight_scale",)  # The first holds the finest scales.

    def __init__(self, files: TensorFiles, key: str, marks: Marks) -> None:
        super().__init__(files, key, (*self._own_parts, "comfy_quant", *INPUT_SCALES))
        self._marks = marks
        self._scales_shape = files.entries[self.parts[self._own_parts[0]]].shape

    def check_type(self) -> None:
        self._check_parts()
        if not self._scales_fit():
            raise self._error(
                f"has a {self._own_parts[0]} of shape {list(self._scales_shape)}, which fits none "
                "of ComfyUI's layouts. Use one of those, or the BF16 checkpoint."
            )

    @abstractmethod
    def _scales_fit(self) -> bool: ...

    def _unrotated(self, values: Tensor) -> Tensor:
        """ConvRot turns each group of columns by a Hadamard matrix that is its own inverse."""
        size = int(self._marks(self.key).get("convrot_groupsize", _USUAL_ROTATION))
        groups = values.view(len(values), -1, size)
        turn = functools.reduce(torch.kron, [_HADAMARD_4 / 2] * (size.bit_length() // 2))
        return (groups @ turn).flatten(1)


class Mxfp8Matrix(_ComfyMatrix):
    kind = "MXFP8"
    _byte_parts = ("comfy_quant", "weight_scale")

    def _scales_fit(self) -> bool:
        rows, (blocks, rest) = self.shape[0], divmod(self.shape[1], formats.MXFP8_BLOCK)
        rows += -rows % formats.SCALE_TILE_ROWS
        blocks += -blocks % formats.SCALE_TILE_COLUMNS
        return not rest and self._scales_shape == (rows, blocks)

    def _decode(self, rows: slice) -> Tensor:
        swizzled = self._files.read_codes(self.parts["weight_scale"])
        blocks = self.shape[1] // formats.MXFP8_BLOCK
        scales = formats.unswizzle_scales(swizzled, self.shape[0], blocks)
        return formats.decode_mxfp8(self._files.read_codes(self.key, rows), scales[rows])


class IntegerMatrix(_ComfyMatrix):
    """INT8, or ConvRot's INT8 or INT4. Their tensors are alike; only the mark tells them apart."""

    kind = "INT8 or INT4"

    def adopt(self, shape: Shape) -> None:
        if shape == (self.shape[0], 2 * self._files.entries[self.key].shape[1]):
            self.shape = shape

    def _scales_fit(self) -> bool:
        rows = self.shape[0]
        return math.prod(self._scales_shape) == 1 or self._scales_shape in ((rows, 1), (rows,))

    def _decode(self, rows: slice) -> Tensor:
        mark, codes = self._marks(self.key), self._files.read(self.key, rows)
        if has_nibbles := mark.get("format") == "convrot_w4a4":
            codes = torch.stack([codes << 4 >> 4, codes >> 4], 2).flatten(1)
        values = codes * self._scales("weight_scale").expand(self.shape[0])[rows, None]
        return self._unrotated(values) if has_nibbles or "convrot" in mark else values


class AwqMatrix(_ComfyMatrix):
    """Two codes in a byte. Each group of columns has a scale and an offset, as [groups, rows]."""

    kind = "AWQ's INT4"
    _own_parts = ("weight_scale", "weight_zeros")

    def __init__(self, files: TensorFiles, key: str, marks: Marks) -> None:
        super().__init__(files, key, marks)
        self.shape = (self.shape[0], 2 * self.shape[1])

    def _scales_fit(self) -> bool:
        shape: Shape = self._files.entries[self.parts["weight_zeros"]].shape
        alike = shape == self._scales_shape and shape[1:] == self.shape[:1]
        return alike and all(shape) and self.shape[1] % shape[0] == 0

    def _decode(self, rows: slice) -> Tensor:
        scales, offsets = (self._part(name).T[rows, :, None].float() for name in self._own_parts)
        levels = formats.unpack_nibbles(self._files.read_codes(self.key, rows)).float() - 8
        return (levels.unflatten(1, (scales.shape[1], -1)) * scales + offsets).flatten(1)


class W4a8Matrix(_ComfyMatrix):
    """Rotated 4-bit codes, which a scale for each group brings to INT8, and one for each row on."""

    kind = "ConvRot's W4A8"
    _own_parts = ("weight_s_rel", "weight_s_channel", "weight_correction", "weight_codebook")
    _byte_parts = ("comfy_quant", "weight_s_rel")

    def __init__(self, files: TensorFiles, key: str, marks: Marks) -> None:
        super().__init__(files, key, marks)
        self.shape = (self.shape[0], 2 * self.shape[1])

    def _scales_fit(self) -> bool:
        return len(self._scales_shape) == 2 and self._scales_shape[0] == self.shape[0]

    def _decode(self, rows: slice) -> Tensor:
        codes = formats.unpack_nibbles(self._files.read_codes(self.key, rows)).long()
        has_book = "weight_codebook" in self.parts
        levels = self._part("weight_codebook").float()[codes] if has_book else codes - 8.0
        scales = self._part("weight_s_rel", rows)
        scales = scales.view(torch.float8_e4m3fn) if scales.dtype == torch.uint8 else scales
        groups = levels.view(*scales.shape, -1) * scales.float()[..., None]
        groups = groups.round().clamp(-127, 127)
        groups *= self._part("weight_s_channel", rows).view(-1, 1, 1)
        if "weight_correction" in self.parts:
            groups += self._part("weight_correction").T[rows, :, None]
        return self._unrotated(groups.flatten(1))


def comfy_matrix(files: TensorFiles, key: str, marks: Marks) -> DecodedMatrix | None:
    """None if the matrix `key` is in none of these formats."""
    layer, dtype = key.rpartition(".")[0], files.entries[key].dtype
    scales = files.entries.get(f"{layer}.weight_scale")
    if dtype == "I8":
        if f"{layer}.weight_smooth_factor" in files.entries:
            raise Error(
                f"{files.file_of(key)}: {key} is in Nunchaku's SVDQuant, which export cannot "
                "decode. Use the BF16 checkpoint, or one in FP8 or NVFP4."
            )
        if f"{layer}.weight_s_rel" in files.entries:
            return W4a8Matrix(files, key, marks)
        if scales:
            kind = AwqMatrix if f"{layer}.weight_zeros" in files.entries else IntegerMatrix
            return kind(files, key, marks)
    if dtype == "F8_E4M3" and scales and scales.dtype in ("F8_E8M0", "U8"):
        # ModelOpt's scales have the same shape in another order, and it may write that header too.
        by_modelopt = "modelopt" in files.metadata.get("quantization_config", "")
        in_header = HEADER_MARKS in files.metadata and not by_modelopt
        if in_header or f"{layer}.comfy_quant" in files.entries:
            return Mxfp8Matrix(files, key, marks)
    return None
