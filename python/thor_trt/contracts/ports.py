"""The vocabulary of a contract."""

from __future__ import annotations

from typing import Literal

DType = Literal["bfloat16", "float32", "int8", "int32"]
Ports = dict[str, DType]  # In the node's order.
Shape = tuple[int, ...]
