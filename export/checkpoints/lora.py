"""Weights with the changes of LoRA files merged in."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from export.checkpoints.lora_keys import Change, LoraKeys, Matrix
from export.checkpoints.tensor_files import TensorFiles
from export.checkpoints.weights import LazyTensor, Storage, Weights
from export.rounding.quantise import QuantisedMatrix
from thor_trt.contracts import Shape
from thor_trt.errors import Error


@dataclass(frozen=True)
class Lora:
    files: TensorFiles
    keys: LoraKeys
    strength: float

    def alters(self, key: str) -> bool:
        return bool(self.strength) and key in self.keys.changes

    def add_to(self, values: Tensor, key: str, shape: Shape, rows: slice) -> None:
        """`values` are those `rows` of the model's tensor, in FP32."""
        for change in self.keys.changes[key]:
            term = self._term(change, shape, rows).view(values.shape)
            values += term.mul_(self.strength * change.scale * self._alpha(change))

    def _term(self, change: Change, shape: Shape, rows: slice) -> Tensor:
        first, *others = change.matrices
        if change.method == "diff":
            return self._read(first[0]).view(shape)[rows]
        if change.method == "lokr":
            outer, inner = map(self._matrix, change.matrices)
            places = torch.arange(shape[0])[rows]
            return outer[places // len(inner), :, None] * inner[places % len(inner), None]
        term = self._matrix(first, rows)
        return term.mul_(self._matrix(others[0], rows)) if change.method == "loha" else term

    def _matrix(self, keys: Matrix, rows: slice = slice(None)) -> Tensor:
        first, *second = (self._read(key).flatten(1) for key in keys)
        return first[rows] @ second[0] if second else first[rows]

    def _alpha(self, change: Change) -> float:
        if not change.alpha_key:
            return 1.0
        if (alpha := self._read(change.alpha_key)).numel() != 1:
            raise Error(f"{self.files.where}: {change.alpha_key} is not one number. Fix it.")
        return alpha.item()

    def _read(self, key: str) -> Tensor:
        values = self.files.read(key).float()
        if not values.isfinite().all():
            raise Error(
                f"{self.files.where}: {key} holds NaN or infinity, as after training that "
                "diverged. Use a file from an earlier step."
            )
        return values


class _Merged(LazyTensor):
    """It has no `input_bound`, since a LoRA moves the activations of every later layer."""

    def __init__(self, key: str, base: LazyTensor, loras: Sequence[Lora]) -> None:
        self._key, self._base, self.shape = key, base, base.shape
        self._loras = [lora for lora in loras if lora.alters(key)]
        self.storage = Storage(base.storage.weight_format) if self._loras else base.storage

    def values(self, rows: slice = slice(None)) -> Tensor:
        values = self._base.values(rows)
        if self._loras:
            values = values.to(torch.float32, copy=True)
        for lora in self._loras:
            lora.add_to(values, self._key, self.shape, rows)
        return values

    def quantised(self, rows: slice = slice(None)) -> QuantisedMatrix:
        return self._base.quantised(rows)


def merged(base: Weights, loras: Sequence[Lora]) -> Weights:
    return Weights({key: _Merged(key, base.tensors[key], loras) for key in base.shapes})
