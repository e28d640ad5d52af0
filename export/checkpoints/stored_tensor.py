"""A checkpoint's tensor, and what the matrices that have scales beside them share."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass

import torch
from torch import Tensor

from export.checkpoints.tensor_files import FLOAT_TYPES, FP8_TYPES, TensorFiles
from export.rounding.quantise import QuantisedMatrix, dequantise
from thor_trt.contracts import Shape, WeightFormat
from thor_trt.errors import Error

INPUT_SCALES = ("input_scale", "scale_input", "activation_scale")
_DIVISORS = ("weight_global_scale", "input_global_scale")
E4M3_NAN = 0x7F
DAMAGED = "The checkpoint is damaged: download it again."


@dataclass(frozen=True)
class Storage:
    weight_format: WeightFormat = "bf16"  # The nearest that the kernels have.
    usable: bool = False  # The kernels can take its codes and scales as they are.
    per_row: bool = False  # `quantised` gives each row a global scale of its own.
    in_blocks: bool = False  # E4M3 with a scale for each block, which `quantised` rounds again.


class StoredTensor:
    def __init__(self, files: TensorFiles, key: str) -> None:
        self.key = key
        self._files = files
        self.shape: Shape = files.entries[key].shape
        self.parts: dict[str, str] = {}  # The keys of its scales and markers, by their last word.
        self.storage = Storage()

    def check_type(self) -> None:
        dtype = self._files.entries[self.key].dtype
        if dtype not in FLOAT_TYPES | FP8_TYPES and not self.storage.usable:
            raise self._error(
                f"is stored as {dtype}. Use a checkpoint in BF16, FP16, FP32, FP8 or NVFP4."
            )

    def values(self, rows: slice = slice(None)) -> Tensor:
        """As stored if that is a plain float type, else in FP32."""
        values = self._files.read(self.key, rows)
        return values if values.itemsize > 1 else values.float()

    def _error(self, problem: str) -> Error:
        return Error(f"{self._files.file_of(self.key)}: {self.key} {problem}")


class ScaledMatrix(StoredTensor, ABC):
    """`names` are the last words of the keys that may belong to it."""

    _code_range: float  # The largest magnitude that an activation's codes and block scales reach.
    _byte_parts: tuple[str, ...] = ("comfy_quant",)  # Its other parts are floats.

    def __init__(self, files: TensorFiles, key: str, names: tuple[str, ...]) -> None:
        super().__init__(files, key)
        keys = {name: f"{key.rpartition('.')[0]}.{name}" for name in names}
        self.parts = {name: part for name, part in keys.items() if part in files.entries}

    def check_type(self) -> None:
        super().check_type()
        for name, key in self.parts.items():
            dtype = self._files.entries[key].dtype
            if dtype not in FLOAT_TYPES and name not in self._byte_parts:
                raise self._error(
                    f"has a {name} of type {dtype}. Use a checkpoint with float scales."
                )

    @abstractmethod
    def quantised(self, rows: slice = slice(None)) -> QuantisedMatrix:
        """In our order. Its storage must be `usable` or `in_blocks`."""

    def values(self, rows: slice = slice(None)) -> Tensor:
        return dequantise(self.quantised(rows))

    def input_bound(self) -> float | None:
        """The largest magnitude of the layer's input that calibration saw."""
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
        largest = float(scales.max(initial=0))
        if not (scales.min(initial=0) >= 0 and math.isfinite(largest)):
            raise self._error(f"has a {name} that is negative, NaN or infinite. {DAMAGED}")
        if name not in _DIVISORS:
            self._in_range(name, largest)
        return torch.from_numpy(scales)

    def _scalar(self, name: str) -> float:
        if (count := math.prod(self._files.entries[self.parts[name]].shape)) != 1:
            raise self._error(f"has a {name} of {count} values, not one. {DAMAGED}")
        return self._scales(name).item()

    def _reciprocal(self, name: str) -> float:
        if (value := self._scalar(name)) < torch.finfo(torch.float32).tiny:
            raise self._error(f"has a {name} of {value:g}, and is divided by it. {DAMAGED}")
        return self._in_range(name, 1 / value)

    def _in_range(self, name: str, factor: float) -> float:
        if factor * self._code_range > torch.finfo(torch.float32).max:
            raise self._error(f"overflows FP32 under its {name}. {DAMAGED}")
        return factor
