"""A checkpoint's tensor, and what the matrices that have scales beside them share."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from export.checkpoints.tensor_files import FLOAT_TYPES, FP8_TYPES, TensorFiles
from export.checkpoints.weights import LazyTensor
from export.rounding.quantise import dequantise
from thor_trt.errors import Error

INPUT_SCALES = ("input_scale", "scale_input", "activation_scale")
E4M3_NAN = 0x7F
DAMAGED = "It was quantised wrongly or damaged since. Use another copy, or the BF16 checkpoint."


class StoredTensor(LazyTensor):
    def __init__(self, files: TensorFiles, key: str) -> None:
        self.key = key
        self._files = files
        self.shape = files.entries[key].shape
        self.parts: dict[str, str] = {}  # The keys of its scales and markers, by their last word.

    def check_type(self) -> None:
        dtype = self._files.entries[self.key].dtype
        if dtype not in FLOAT_TYPES | FP8_TYPES and not self.storage.usable:
            raise self._error(
                f"is stored as {dtype}. Use a checkpoint in BF16, FP16, FP32, FP8 or NVFP4."
            )

    def values(self, rows: slice = slice(None)) -> Tensor:
        values = self._files.read(self.key, rows)
        return values if values.itemsize > 1 else values.float()

    def _error(self, problem: str) -> Error:
        return Error(f"{self._files.file_of(self.key)}: {self.key} {problem}")


class ScaledMatrix(StoredTensor):
    """`names` are the last words of the keys that may belong to it."""

    _code_range: float  # The largest magnitude that an activation's codes and block scales reach.
    _byte_parts: tuple[str, ...] = ("comfy_quant",)  # Its other parts are floats.

    def __init__(self, files: TensorFiles, key: str, names: tuple[str, ...]) -> None:
        super().__init__(files, key)
        keys = {name: f"{key.rpartition('.')[0]}.{name}" for name in names}
        self.parts = {name: part for name, part in keys.items() if part in files.entries}

    def check_type(self) -> None:
        super().check_type()
        self._check_parts()

    def _check_parts(self) -> None:
        for name, key in self.parts.items():
            dtype = self._files.entries[key].dtype
            if dtype not in FLOAT_TYPES and name not in self._byte_parts:
                raise self._error(
                    f"has a {name} of type {dtype}. Use a checkpoint with float scales."
                )

    def values(self, rows: slice = slice(None)) -> Tensor:
        return dequantise(self.quantised(rows))

    def input_bound(self) -> float | None:
        if "input_absmax" in self.parts:
            return self._scalar("input_absmax") or None
        if "input_global_scale" in self.parts:
            return self._code_range * self._reciprocal("input_global_scale")
        for name in INPUT_SCALES:
            # Converters that do not calibrate write a 1.
            if name in self.parts and (scale := self._scalar(name)) not in (0, 1):
                return self._code_range * scale
        return None

    def _scales(self, name: str) -> Tensor:
        scales = self._files.read_floats(self.parts[name])
        if not (scales.min(initial=0) >= 0 and math.isfinite(scales.max(initial=0))):
            raise self._error(f"has a {name} that is negative, NaN or infinite. {DAMAGED}")
        return torch.from_numpy(scales)

    def _scalar(self, name: str) -> float:
        if (count := math.prod(self._files.entries[self.parts[name]].shape)) != 1:
            raise self._error(f"has a {name} of {count} values, not one. Use another conversion.")
        return self._scales(name).item()

    def _reciprocal(self, name: str) -> float:
        if (value := self._scalar(name)) < torch.finfo(torch.float32).tiny:
            raise self._error(f"has a {name} of {value:g}, and is divided by it. {DAMAGED}")
        return 1 / value
