"""What the CUDA driver says of the first GPU. It needs no Python package."""

from __future__ import annotations

import ctypes
import functools
from dataclasses import dataclass

_INTEGRATED, _MAJOR, _MINOR = 18, 75, 76  # Of CUdevice_attribute.


@dataclass(frozen=True)
class Gpu:
    name: str  # With its architecture, such as "NVIDIA Thor (sm_110)".
    shares_host_memory: bool


@functools.cache
def first_gpu() -> Gpu | None:
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None
    device, name = ctypes.c_int(), ctypes.create_string_buffer(256)
    if driver.cuInit(0) or driver.cuDeviceGet(ctypes.byref(device), 0):
        return None
    driver.cuDeviceGetName(name, len(name), device)

    def attribute(number: int) -> int:
        value = ctypes.c_int()
        driver.cuDeviceGetAttribute(ctypes.byref(value), number, device)
        return value.value

    architecture = f"sm_{attribute(_MAJOR)}{attribute(_MINOR)}"
    return Gpu(f"{name.value.decode()} ({architecture})", bool(attribute(_INTEGRATED)))


def shares_host_memory() -> bool:
    gpu = first_gpu()
    return gpu is not None and gpu.shares_host_memory
