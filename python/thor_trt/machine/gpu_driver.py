"""What the CUDA driver says of itself and of the first GPU. It needs no Python package."""

from __future__ import annotations

import ctypes
import functools
from dataclasses import dataclass

LIBRARY = "libcuda.so.1"
_INTEGRATED, _MAJOR, _MINOR = 18, 75, 76  # Of CUdevice_attribute.


@dataclass(frozen=True)
class Gpu:
    name: str  # With its architecture, such as "NVIDIA Thor (sm_110)".
    shares_host_memory: bool


@dataclass(frozen=True)
class Driver:
    cuda_version: tuple[int, int]  # The newest that it serves.
    gpu: Gpu | None = None
    capability: int = 0  # The GPU's: 110 for Thor.
    memory_bytes: int = 0
    failure: str = ""  # CUDA's name for why there is no GPU.


def query() -> Driver | None:
    """None if no driver is installed."""
    try:
        driver = ctypes.CDLL(LIBRARY)
    except OSError:
        return None
    version, device = ctypes.c_int(), ctypes.c_int()
    driver.cuDriverGetVersion(ctypes.byref(version))
    cuda_version = version.value // 1000, version.value % 1000 // 10
    if status := driver.cuInit(0) or driver.cuDeviceGet(ctypes.byref(device), 0):
        failure = ctypes.c_char_p()
        driver.cuGetErrorName(status, ctypes.byref(failure))
        return Driver(cuda_version, failure=(failure.value or b"error %d" % status).decode())

    def attribute(number: int) -> int:
        value = ctypes.c_int()
        driver.cuDeviceGetAttribute(ctypes.byref(value), number, device)
        return value.value

    name, memory = ctypes.create_string_buffer(256), ctypes.c_size_t()
    driver.cuDeviceGetName(name, len(name), device)
    driver.cuDeviceTotalMem_v2(ctypes.byref(memory), device)
    capability = 10 * attribute(_MAJOR) + attribute(_MINOR)
    gpu = Gpu(f"{name.value.decode()} (sm_{capability})", bool(attribute(_INTEGRATED)))
    return Driver(cuda_version, gpu, capability, memory.value)


@functools.cache
def first_gpu() -> Gpu | None:
    driver = query()
    return driver.gpu if driver else None


def shares_host_memory() -> bool:
    gpu = first_gpu()
    return gpu is not None and gpu.shares_host_memory
