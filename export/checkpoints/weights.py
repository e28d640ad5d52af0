"""A model's weights: tensors by name, each read or computed only when it is asked for."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass

from torch import Tensor

from export.rounding.quantise import QuantisedMatrix
from thor_trt.contracts import Shape, WeightFormat


@dataclass(frozen=True)
class Storage:
    weight_format: WeightFormat = "bf16"  # The nearest that the kernels have.
    usable: bool = False  # The kernels can take its codes and scales as they are.
    per_row: bool = False  # `quantised` gives each row a global scale of its own.
    in_blocks: bool = False  # E4M3 with a scale for each block, which `quantised` rounds again.


class LazyTensor(ABC):
    """Its shape and storage are known without reading it."""

    shape: Shape
    storage = Storage()

    @abstractmethod
    def values(self, rows: slice = slice(None)) -> Tensor:
        """BF16, FP16 and FP32 come as they are stored, and all else in FP32."""

    def quantised(self, rows: slice = slice(None)) -> QuantisedMatrix:
        """Its own codes, in our order. Its storage must be `usable` or `in_blocks`."""
        raise TypeError("this tensor has no codes")

    def input_bound(self) -> float | None:
        """The largest magnitude of its layer's input that calibration saw."""
        return None


@dataclass
class Computed(LazyTensor):
    shape: Shape
    compute: Callable[[slice], Tensor]

    def values(self, rows: slice = slice(None)) -> Tensor:
        return self.compute(rows)


class Weights:
    def __init__(self, tensors: Mapping[str, LazyTensor]) -> None:
        self.tensors = tensors
        self.shapes = {key: tensor.shape for key, tensor in tensors.items()}

    def only(self, keys: Iterable[str]) -> Weights:
        return Weights({key: self.tensors[key] for key in keys})

    def tensor(self, key: str, rows: slice = slice(None)) -> Tensor:
        return self.tensors[key].values(rows)

    def storage(self, key: str) -> Storage:
        """A layer without a tensor of its own, such as a tied head, counts as unquantised."""
        return self.tensors.get(key, LazyTensor).storage
