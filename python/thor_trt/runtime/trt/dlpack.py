"""DLPack capsules through ctypes, since NumPy's take neither BF16 nor a GPU's memory."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np

from thor_trt.runtime.host_arrays import BFLOAT16

CPU, CUDA, CUDA_HOST, CUDA_MANAGED = 1, 2, 3, 13  # Of DLDeviceType.
_TYPE_CODES = {"int": 0, "uint": 1, "float": 2, "bfloat": 4, "complex": 5, "bool": 6}


class _Tensor(ctypes.Structure):
    """A DLTensor, which is also the start of a DLManagedTensor."""

    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.POINTER(_Tensor), ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


@dataclass(frozen=True)
class Layout:
    address: int
    shape: tuple[int, ...]
    dtype: np.dtype
    strides: tuple[int, ...] | None = None  # In bytes. None is dense.

    def view(self, owner: object = None) -> np.ndarray:
        """Keeps `owner` alive. Its elements can be read only if the memory is the host's."""
        interface = {
            "version": 3,
            "data": (self.address, False),
            "shape": self.shape,
            "strides": self.strides,
            "typestr": "<u2" if self.dtype == BFLOAT16 else self.dtype.str,
        }
        holder = SimpleNamespace(__array_interface__=interface, owner=owner)
        return np.asarray(holder).view(self.dtype)


def read(capsule: object) -> Layout:
    """The capsule stays unconsumed, so the memory lives for as long as it does."""
    tensor = _capsule_pointer(capsule, b"dltensor").contents
    kind = next((name for name, code in _TYPE_CODES.items() if code == tensor.code), None)
    if kind is None or tensor.lanes != 1:
        raise TypeError(f"its DLPack type code, {tensor.code}, is not supported")
    dtype = np.dtype(kind if kind == "bool" else f"{kind}{tensor.bits}")
    axes = range(tensor.ndim)
    strides = tuple(tensor.strides[i] * dtype.itemsize for i in axes) if tensor.strides else None
    shape = tuple(tensor.shape[i] for i in axes)
    if 0 in shape:
        raise ValueError("it is empty")
    return Layout(tensor.data + tensor.byte_offset, shape, dtype, strides)


def export(layout: Layout, device: Sequence[int], owner: object) -> object:
    """NumPy makes the capsule and its deleter; only the device and BF16's code are ours."""
    array = layout.view(owner)
    capsule = (array.view(np.uint16) if layout.dtype == BFLOAT16 else array).__dlpack__()
    tensor = _capsule_pointer(capsule, b"dltensor").contents
    tensor.device_type, tensor.device_id = device
    if layout.dtype == BFLOAT16:
        tensor.code = _TYPE_CODES["bfloat"]
    return capsule
