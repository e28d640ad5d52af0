"""A matrix in any writer's NVFP4."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from export.checkpoints.stored_tensor import DAMAGED, E4M3_NAN, ScaledMatrix
from export.checkpoints.tensor_files import TensorFiles
from export.checkpoints.weights import Storage
from export.rounding.quantise import QuantisedMatrix, quantise_nvfp4
from thor_trt import formats

_SCALES = ("weight_scale", "weight_scale_2", "weight_global_scale", "alpha")
# The global scale of an all-zero matrix, under each of its names.
_OF_ZEROS = {"weight_scale_2": 0.0, "weight_global_scale": torch.inf, "alpha": 0.0}
_PARTS = (*_SCALES, "input_scale", "input_global_scale", "input_absmax", "comfy_quant")


@dataclass(frozen=True)
class Nvfp4Layout:
    high_nibble_first: bool
    swizzled: bool


class Nvfp4Matrix(ScaledMatrix):
    _code_range = formats.E2M1_MAX * formats.E4M3_MAX
    _byte_parts = ("comfy_quant", "weight_scale")

    def __init__(self, files: TensorFiles, key: str, layout: Callable[[], Nvfp4Layout]) -> None:
        super().__init__(files, key, _PARTS)
        self._layout = layout  # It follows from the whole checkpoint, once that is downloaded.
        self.shape = (self.shape[0], 2 * self.shape[1])
        forms = ({"weight_scale_2"}, {"weight_global_scale"}, {"alpha", "input_global_scale"})
        if not any(form | {"weight_scale"} <= self.parts.keys() for form in forms):
            raise self._error(
                "holds packed bytes, but lacks NVFP4's weight_scale or its global scale "
                "(weight_scale_2, weight_global_scale or alpha). Other 4-bit formats are not "
                "supported: use an NVFP4, FP8 or BF16 checkpoint."
            )
        scales = self._files.entries[self.parts["weight_scale"]]
        fits = self.shape[1] % formats.NVFP4_BLOCK == 0 and any(map(self.may_be, (False, True)))
        if scales.dtype not in ("F8_E4M3", "U8") or not fits:
            raise self._error(
                f"has a weight_scale of {scales.dtype} {list(scales.shape)}, where NVFP4 has E4M3 "
                f"{list(self._block_scales_shape(False))}. Use an NVFP4, FP8 or BF16 checkpoint."
            )
        self.storage = Storage("nvfp4", usable=True)

    def quantised(self, rows: slice = slice(None)) -> QuantisedMatrix:
        layout, codes = self._layout(), self._files.read_bytes(self.key, rows)
        if self.is_zero():
            return quantise_nvfp4(torch.zeros(len(codes), self.shape[1], dtype=torch.bfloat16))
        if layout.high_nibble_first:
            codes = (codes << 4) | (codes >> 4)
        if "weight_scale_2" in self.parts:
            scale = self._scalar("weight_scale_2")
        elif "weight_global_scale" in self.parts:
            scale = self._reciprocal("weight_global_scale")
        else:  # alpha is the product of the weights' and the activations' scales.
            scale = self._scalar("alpha") / self._reciprocal("input_global_scale")
        block_scales = self.block_scales(layout.swizzled)[rows]
        return QuantisedMatrix(torch.from_numpy(codes).view(torch.int8), scale, block_scales)

    def is_zero(self) -> bool:
        """Writers divide by the largest weight, and store NaN block scales if that is 0."""
        name = next(name for name in _OF_ZEROS if name in self.parts)
        if not (self._files.read_floats(self.parts[name]) == _OF_ZEROS[name]).all():
            return False
        scales = self._files.read(self.parts["weight_scale"]).view(torch.uint8) & E4M3_NAN
        return bool(((scales == E4M3_NAN) | (scales == 0)).all())  # Swizzling pads with 0.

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
        # Negative ones lie above NaN as bytes. torch would wake all its threads for so few.
        if scales.numpy().view(np.uint8).max() >= E4M3_NAN:
            raise self._error(f"has a weight_scale that is negative or NaN. {DAMAGED}")
        return scales.contiguous()

    def may_be(self, swizzled: bool) -> bool:
        shape = self._files.entries[self.parts["weight_scale"]].shape
        return shape == self._block_scales_shape(swizzled)

    def _block_scales_shape(self, swizzled: bool) -> tuple[int, int]:
        rows, columns = self.shape[0], self.shape[1] // formats.NVFP4_BLOCK
        if swizzled:
            rows += -rows % formats.SCALE_TILE_ROWS
            columns += -columns % formats.SCALE_TILE_COLUMNS
        return rows, columns
