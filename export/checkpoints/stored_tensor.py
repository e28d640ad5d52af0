"""A checkpoint's tensor with the scales stored beside it, in any writer's FP8 or NVFP4.

What a tensor is follows from its type and its scales alone. Writers' lists of the layers that they
left out are unreliable.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from export.checkpoints.fp8_blocks import FP8_BLOCK, rescale_rows
from export.checkpoints.tensor_files import FLOAT_TYPES, FP8_TYPES, TensorFiles
from export.quantise import QuantisedMatrix, dequantise
from thor_trt import formats
from thor_trt.contracts import Shape, WeightFormat
from thor_trt.errors import Error

_FP8_SCALES = ("weight_scale", "scale_weight", "weight_scale_inv")  # All three multiply.
_INPUT_SCALES = ("input_scale", "scale_input", "activation_scale")
_FP8_PARTS = (*_FP8_SCALES, *_INPUT_SCALES, "comfy_quant")
_NVFP4_SCALES = ("weight_scale", "weight_scale_2", "weight_global_scale", "alpha")
_NVFP4_PARTS = (*_NVFP4_SCALES, "input_scale", "input_global_scale", "input_absmax", "comfy_quant")
_NVFP4_RANGE = formats.E2M1_MAX * formats.E4M3_MAX
_LARGEST_UNSCALED = 240  # Only scaling brings a weight matrix near the top of E4M3.
_E4M3_NAN = 0x7F
_DAMAGED = "The checkpoint is damaged: download it again."


@dataclass(frozen=True)
class Storage:
    weight_format: WeightFormat = "bf16"  # The nearest that the kernels have.
    usable: bool = False  # The kernels can take its codes and scales as they are.
    per_row: bool = False  # `quantised` gives each row a global scale of its own.
    in_blocks: bool = False  # E4M3 with a scale for each block, which `quantised` rounds again.


@dataclass(frozen=True)
class Nvfp4Layout:
    high_nibble_first: bool
    swizzled: bool


class StoredTensor:
    def __init__(self, files: TensorFiles, key: str) -> None:
        self.key = key
        self._files = files
        entry = files.entries[key]
        self.shape: Shape = entry.shape
        self.parts: dict[str, str] = {}  # The keys of its scales and markers, by their last word.
        self.storage = Storage()
        is_matrix = len(entry.shape) == 2 and key.endswith((".weight", ".weight_packed"))
        if is_matrix and entry.dtype == "U8":
            self._describe_nvfp4()
        elif is_matrix and entry.dtype in FP8_TYPES:
            self._describe_fp8()

    @property
    def lacks_scale(self) -> bool:
        return self.storage.weight_format == "fp8" and not self._fp8_scale()

    def check_type(self) -> None:
        dtype = self._files.entries[self.key].dtype
        if dtype not in FLOAT_TYPES | FP8_TYPES and not self.storage.usable:
            raise self._error(
                f"is stored as {dtype}. Use a checkpoint in BF16, FP16, FP32, FP8 or NVFP4."
            )

    def values(self, layout: Nvfp4Layout | None, rows: slice = slice(None)) -> Tensor:
        """As stored if that is a plain float type, else in FP32."""
        if self.storage.usable:
            return dequantise(self.quantised(layout, rows))
        values = self._files.read(self.key, rows)
        if values.itemsize > 1:
            return values
        if not (name := self._fp8_scale()):
            return values.float()
        scales = self._scales(name)
        if scales.numel() in (1, self.shape[0]):
            return values.float() * scales.expand(self.shape[0])[rows, None]
        row_blocks, column_blocks = (torch.arange(size) // FP8_BLOCK for size in self.shape)
        return values.float() * scales.view(self._fp8_blocks())[row_blocks[rows]][:, column_blocks]

    def quantised(self, layout: Nvfp4Layout | None, rows: slice = slice(None)) -> QuantisedMatrix:
        """In our order. Its storage must be `usable` or `in_blocks`."""
        codes = self._files.read(self.key, rows).view(torch.uint8)
        if self.storage.weight_format == "fp8":
            return self._fp8(codes, rows)
        assert layout is not None
        if layout.high_nibble_first:
            codes = (codes << 4) | (codes >> 4)
        if "weight_scale_2" in self.parts:
            scale = self._scalar("weight_scale_2")
        elif "weight_global_scale" in self.parts:
            scale = self._reciprocal("weight_global_scale")
        else:  # alpha is the product of the weights' and the activations' scales.
            scale = self._scalar("alpha") / self._reciprocal("input_global_scale")
        block_scales = self.block_scales(layout.swizzled)[rows]
        return QuantisedMatrix(codes.view(torch.int8), scale, block_scales)

    def block_scales(self, swizzled: bool) -> Tensor:
        scales = self._files.read(self.parts["weight_scale"]).view(torch.int8)
        if scales.shape != self._block_scales_shape(swizzled):
            order = "swizzled" if swizzled else "row-major"
            raise self._error(
                f"has block scales of shape {list(scales.shape)}, which cannot be {order}. "
                "Name its writer with --nvfp4-convention."
            )
        if swizzled:
            scales = formats.unswizzle_scales(scales, *self._block_scales_shape(False))
        if scales.min() < 0 or scales.max() == _E4M3_NAN:
            raise self._error(f"has a weight_scale that is negative or NaN. {_DAMAGED}")
        return scales.contiguous()

    def may_be(self, swizzled: bool) -> bool:
        shape = self._files.entries[self.parts["weight_scale"]].shape
        return shape == self._block_scales_shape(swizzled)

    def input_bound(self) -> float | None:
        """The largest magnitude of the layer's input that calibration saw."""
        code_range = _NVFP4_RANGE if self.storage.weight_format == "nvfp4" else formats.E4M3_MAX
        if "input_absmax" in self.parts:
            return self._scalar("input_absmax") or None
        if "input_global_scale" in self.parts:
            return code_range * self._reciprocal("input_global_scale")
        for name in _INPUT_SCALES:
            # Converters that do not calibrate write a 1.
            if name in self.parts and (scale := self._scalar(name)) not in (0, 1):
                return code_range * scale
        return None

    def _find_parts(self, names: tuple[str, ...]) -> None:
        keys = {name: f"{self.key.rpartition('.')[0]}.{name}" for name in names}
        self.parts = {name: key for name, key in keys.items() if key in self._files.entries}

    def _describe_fp8(self) -> None:
        self._find_parts(_FP8_PARTS)
        name, rows = self._fp8_scale(), self.shape[0]
        shape = self._files.entries[self.parts[name]].shape if name else ()
        sizes = [size for size in shape if size != 1]
        per_row = sizes == [rows] and shape[0] == rows
        if sizes and not per_row and sizes != [size for size in self._fp8_blocks() if size != 1]:
            raise self._error(
                f"has a {name} of shape {list(shape)}. Use FP8 with a scale for each tensor, "
                f"output channel or {FP8_BLOCK}x{FP8_BLOCK} block."
            )
        is_e4m3 = self._files.entries[self.key].dtype == "F8_E4M3"
        usable = is_e4m3 and (per_row or not sizes)
        self.storage = Storage("fp8", usable, is_e4m3 and bool(sizes), is_e4m3 and not usable)

    def _describe_nvfp4(self) -> None:
        self._find_parts(_NVFP4_PARTS)
        self.shape = (self.shape[0], 2 * self.shape[1])
        forms = ({"weight_scale_2"}, {"weight_global_scale"}, {"alpha", "input_global_scale"})
        if not any(form | {"weight_scale"} <= self.parts.keys() for form in forms):
            raise self._error(
                "holds packed bytes, but lacks NVFP4's weight_scale or its global scale "
                "(weight_scale_2, weight_global_scale or alpha). If it is NVFP4, download it "
                "again; other 4-bit formats are not supported."
            )
        scales = self._files.entries[self.parts["weight_scale"]]
        fits = self.shape[1] % formats.NVFP4_BLOCK == 0 and any(map(self.may_be, (False, True)))
        if scales.dtype not in ("F8_E4M3", "U8") or not fits:
            raise self._error(
                f"has a weight_scale of {scales.dtype} {list(scales.shape)}, where NVFP4 has E4M3 "
                f"{list(self._block_scales_shape(False))}. Use an NVFP4, FP8 or BF16 checkpoint."
            )
        self.storage = Storage("nvfp4", usable=True)

    def _block_scales_shape(self, swizzled: bool) -> tuple[int, int]:
        rows, columns = self.shape[0], self.shape[1] // formats.NVFP4_BLOCK
        if swizzled:
            rows += -rows % formats.SCALE_TILE_ROWS
            columns += -columns % formats.SCALE_TILE_COLUMNS
        return rows, columns

    def _fp8_blocks(self) -> list[int]:
        return [-(-size // FP8_BLOCK) for size in self.shape]

    def _fp8_scale(self) -> str | None:
        return next((name for name in _FP8_SCALES if name in self.parts), None)

    def _fp8(self, codes: Tensor, rows: slice) -> QuantisedMatrix:
        name, top = self._fp8_scale(), (codes & _E4M3_NAN).max()
        if top == _E4M3_NAN:
            raise self._error(f"holds NaN. {_DAMAGED}")
        if not name and formats.decode_e4m3(top) >= _LARGEST_UNSCALED:
            raise self._error(f"was scaled to fill FP8's range, and its scale is gone. {_DAMAGED}")
        if name and self.storage.in_blocks:
            return rescale_rows(codes, self._scales(name).view(self._fp8_blocks()), rows)
        if name and self.storage.per_row:
            return QuantisedMatrix(codes.view(torch.int8), 1.0, row_scales=self._scales(name)[rows])
        return QuantisedMatrix(codes.view(torch.int8), self._scalar(name) if name else 1.0)

    def _scales(self, name: str) -> Tensor:
        if (dtype := self._files.entries[self.parts[name]].dtype) not in FLOAT_TYPES:
            raise self._error(f"has a {name} of type {dtype}. Use a checkpoint with float scales.")
        scales = self._files.read(self.parts[name]).float().flatten()
        if not (scales.isfinite() & (scales >= 0)).all():
            raise self._error(f"has a {name} that is negative, NaN or infinite. {_DAMAGED}")
        return scales

    def _scalar(self, name: str) -> float:
        if (count := math.prod(self._files.entries[self.parts[name]].shape)) != 1:
            raise self._error(f"has a {name} of {count} values, not one. {_DAMAGED}")
        return self._scales(name).item()

    def _reciprocal(self, name: str) -> float:
        if (value := self._scalar(name)) < torch.finfo(torch.float32).tiny:
            raise self._error(f"has a {name} of {value:g}, and is divided by it. {_DAMAGED}")
        return 1 / value

    def _error(self, problem: str) -> Error:
        return Error(f"{self._files.file_of(self.key)}: {self.key} {problem}")
