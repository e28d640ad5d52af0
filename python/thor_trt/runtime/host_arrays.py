"""The one rule by which every backend casts what a caller gives it."""

from __future__ import annotations

from typing import Any

import ml_dtypes
import numpy as np

from thor_trt.errors import Error

BFLOAT16 = np.dtype(ml_dtypes.bfloat16)


def is_dlpack(value: Any) -> bool:
    """NumPy's own arrays do not count: their DLPack refuses BF16 and other byte orders."""
    return hasattr(value, "__dlpack__") and not isinstance(value, np.ndarray)


def cast(value: Any, dtype: np.dtype, name: str) -> np.ndarray:
    """A dense copy of a number, a list or a NumPy array."""
    try:
        array = np.asarray(value)
    except (TypeError, ValueError) as error:
        raise not_numbers(name, error) from None
    if array.dtype.kind == "c":
        raise Error(f"{name} is complex; give real numbers.")
    if not np.can_cast(array.dtype, np.float64, "same_kind"):
        raise not_numbers(name, f"its type is {array.dtype}")
    if dtype.kind == "i" and array.size:
        if array.dtype.kind not in "biu":
            raise Error(f"{name} has the type {array.dtype}; give integers.")
        if not np.iinfo(dtype).min <= array.min() <= array.max() <= np.iinfo(dtype).max:
            raise Error(f"{name} holds a number that does not fit the type {dtype}.")
    return array.astype(dtype, order="C")


def not_numbers(name: str, cause: object) -> Error:
    return Error(f"{name} must be a NumPy array or DLPack tensor of numbers: {cause}")
