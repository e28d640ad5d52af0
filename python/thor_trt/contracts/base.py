"""What every contract states, and the terms that it uses."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

DType = Literal["bfloat16", "float32", "int8", "int32"]
Ports = dict[str, DType]  # In the node's order.
Shape = tuple[int, ...]
Shapes = Mapping[str, Shape]  # By port.


@dataclass(frozen=True)
class Limit:
    most: int
    step: int = 1

    def takes(self, size: int) -> bool:
        return size <= self.most and size % self.step == 0

    def __str__(self) -> str:
        return f"a multiple of {self.step} " * (self.step > 1) + f"up to {self.most}"


# By an attribute, a letter in the docstring's shapes, or "rows", "tokens" or "tiles".
Limits = dict[str, Limit]

# Of the ops that carry a state from call to call.
SEQUENCE_LIMITS = {"B": Limit(65535), "T": Limit(2**22)}
SEQUENCE_HEADS = Limit(256)


class Contract(ABC):
    """`shapes` are those of the inputs. By default an op gives one tensor, shaped as its x."""

    @abstractmethod
    def inputs(self) -> Ports: ...

    @abstractmethod
    def limits(self) -> Limits:
        """The sizes that the kernels take. Export and the runtime ask here."""

    def outputs(self) -> Ports:
        return {"y": "bfloat16"}

    def output_shapes(self, shapes: Shapes) -> list[Shape]:
        return [shapes["x"]]

    def flops(self, shapes: Shapes, kept_blocks: int = 0) -> int:
        """Of the matrix products that the result needs, without padding or skipped blocks."""
        return 0


def slot_ports(has_slots: int) -> Ports:
    return {"slots": "int32"} if has_slots else {}


def count_rows(shape: Shape) -> int:
    return math.prod(shape[:-1])


def count_tokens(shape: Shape) -> int:
    """Of one entry of the batch."""
    return math.prod(shape[1:-1])


def ceil_div(size: int, step: int) -> int:
    return -(-size // step)
