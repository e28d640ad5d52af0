"""Weights with the changes of LoRA files merged in."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from export.checkpoints import transforms
from export.checkpoints.tensor_files import TensorFiles
from export.checkpoints.weights import LazyTensor, Storage, Weights
from export.rounding.quantise import QuantisedMatrix
from thor_trt.adapters.lora_file import not_finite
from thor_trt.adapters.lora_keys import Change, LoraKeys, Magnitude, Matrix
from thor_trt.contracts import Shape
from thor_trt.errors import Error

_ALL = slice(None)


@dataclass(frozen=True)
class Lora:
    files: TensorFiles
    keys: LoraKeys
    strength: float
    unmerged: frozenset[str] = frozenset()  # The keys whose changes are stored beside the weights.

    def alters(self, key: str) -> bool:
        return bool(self.strength) and key in self.keys.changes and key not in self.unmerged

    def factors(self, change: Change) -> tuple[Tensor, Tensor]:
        """A plain pair's down and up, with the strength in down."""
        up, down = (self.read(key).flatten(1) for key in change.matrices[0])
        return down * (self.strength * change.scale * self._alpha(change)), up

    def difference(self, change: Change, shape: Shape, rows: slice) -> Tensor:
        """Those `rows` of what it adds to a tensor of `shape` at a strength of 1."""
        term = self._term(change, shape, rows).reshape(-1, *shape[1:])
        return term.mul_(change.scale * self._alpha(change))

    def transformed(self, change: Change, values: Tensor, weight: LazyTensor) -> Tensor:
        """What a `Transform` adds to all of `values`, which belong to the layer of `weight`."""
        parts = dict(zip(change.roles, map(self.read, change.matrices[0]), strict=True))
        match change.method:
            case "oft" | "boft":  # Their alpha limits the rotation.
                limit = self._alpha(change) if change.alpha_key else 0
                return transforms.comfyui_rotation(values, parts, limit, self.strength)
            case "glora":
                return transforms.comfyui_glora(values, parts) * change.scale * self._alpha(change)
            case "peft_oft":
                return transforms.peft_oft(values, parts, change.cayley)
            case "peft_boft":
                return transforms.peft_boft(values, parts)
            case "peft_glora":
                return transforms.peft_glora(values, parts)
        return transforms.peft_glora_bias(values, parts, weight.values().float())

    def _term(self, change: Change, shape: Shape, rows: slice) -> Tensor:
        first, *others = change.matrices
        if change.method == "diff":
            return self.read(first[0]).view(shape)[rows]
        if change.method == "lokr":
            outer, inner = map(self._matrix, change.matrices)
            places = torch.arange(shape[0])[rows]
            return outer[places // len(inner), :, None] * inner[places % len(inner), None]
        term = self._matrix(first, rows)
        return term.mul_(self._matrix(others[0], rows)) if change.method == "loha" else term

    def _matrix(self, keys: Matrix, rows: slice = slice(None)) -> Tensor:
        first, *second = (self.read(key).flatten(1) for key in keys)
        return first[rows] @ second[0] if second else first[rows]

    def _alpha(self, change: Change) -> float:
        if not change.alpha_key:
            return 1.0
        if (alpha := self.read(change.alpha_key)).numel() != 1:
            raise Error(f"{self.files.where}: {change.alpha_key} is not one number. Fix it.")
        return alpha.item()

    def read(self, key: str) -> Tensor:
        values = self.files.read(key).float()
        if not values.isfinite().all():
            raise not_finite(self.files.where, key)
        return values


class _Merged(LazyTensor):
    """It has no `input_bound`, since a LoRA moves the activations of every later layer."""

    def __init__(self, key: str, model: Weights, loras: Sequence[Lora]) -> None:
        base = model.tensors[key]
        self._weight = model.tensors.get(key.removesuffix("bias") + "weight", base)
        self._base, self.shape = base, base.shape
        self._changes = [
            (x, change) for x in loras if x.alters(key) for change in x.keys.changes[key]
        ]
        self.storage = Storage(base.storage.weight_format) if self._changes else base.storage
        self._column_lengths: dict[int, Tensor] = {}  # By the place in `_changes`.

    def values(self, rows: slice = _ALL) -> Tensor:
        if rows != _ALL and any(change.roles for _, change in self._changes):
            return _whole(self)[rows].clone()
        stored = self._base.values(rows)
        values = stored.to(torch.float32, copy=True) if self._changes else stored
        for place, (lora, change) in enumerate(self._changes):
            if change.roles:
                added = lora.transformed(change, values, self._weight)
            else:
                added = lora.difference(change, self.shape, rows)
            if not (magnitude := change.magnitude):
                values.add_(added, alpha=lora.strength)
            elif magnitude.convention == "peft":  # It measures without the other adapters.
                added *= lora.strength
                factors = self._wanted(lora, magnitude, rows) / _lengths(stored + added, 0)
                values.add_(added).mul_(factors)
            else:
                changed = added.add_(values)
                if magnitude.convention == "comfyui_rows":  # It measures them before the change.
                    factors = self._wanted(lora, magnitude, rows) / _lengths(values, 0)
                else:
                    lengths = self._columns(place, changed, rows)
                    factors = lora.read(magnitude.key).view_as(lengths) / lengths
                values.lerp_(changed.mul_(factors), lora.strength)
        return values

    def _wanted(self, lora: Lora, magnitude: Magnitude, rows: slice) -> Tensor:
        return lora.read(magnitude.key).view(-1, *[1] * (len(self.shape) - 1))[rows]

    def _columns(self, place: int, changed: Tensor, rows: slice) -> Tensor:
        """Their lengths take all rows, so they are kept for a tensor that is read in pieces."""
        if rows == _ALL:
            self._column_lengths[place] = _lengths(changed, 1)
        elif place not in self._column_lengths:
            self.values()
        return self._column_lengths[place]

    def quantised(self, rows: slice = slice(None)) -> QuantisedMatrix:
        return self._base.quantised(rows)


@functools.lru_cache(maxsize=1)  # A rotation mixes rows, and a tensor is read in many pieces.
def _whole(tensor: _Merged) -> Tensor:
    return tensor.values()


def _lengths(values: Tensor, axis: int) -> Tensor:
    """One for each place along `axis`, and never zero."""
    others = [x for x in range(values.ndim) if x != axis]
    return values.square().sum(others, keepdim=True).sqrt() + torch.finfo(values.dtype).eps


def merged(base: Weights, loras: Sequence[Lora]) -> Weights:
    return Weights({key: _Merged(key, base, loras) for key in base.shapes})
