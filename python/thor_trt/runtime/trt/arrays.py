"""Arrays in the GPU's memory, and the pool that reuses their buffers."""

from __future__ import annotations

import contextlib
import dataclasses
import gc
import math
import weakref
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np

from thor_trt.errors import Error, OutOfMemory
from thor_trt.runtime import host_arrays
from thor_trt.runtime.backend import DeviceArray
from thor_trt.runtime.trt import dlpack
from thor_trt.runtime.trt.device import ALIGNMENT, Allocation, Device
from thor_trt.runtime.trt.staging import staging_of

_Result = TypeVar("_Result")


class CudaArray(DeviceArray):
    """`owner` is whatever keeps the memory alive."""

    def __init__(
        self, device: Device, address: int, shape: Sequence[int], dtype: np.dtype, owner: object
    ) -> None:
        self.address, self.shape, self.dtype = address, tuple(shape), dtype
        self.size_bytes = math.prod(shape) * dtype.itemsize
        self._device, self._owner = device, owner

    def numpy(self) -> np.ndarray:
        array = np.empty(self.shape, self.dtype)
        self._device.copy(array.ctypes.data, self.address, self.size_bytes)
        self._device.synchronize()
        return array

    def __getitem__(self, rows: slice) -> CudaArray:
        span = range(self.shape[0])[rows.start : rows.stop]
        address = self.address + span.start * math.prod(self.shape[1:]) * self.dtype.itemsize
        return CudaArray(self._device, address, (len(span), *self.shape[1:]), self.dtype, self)

    def reshape(self, shape: Sequence[int]) -> CudaArray:
        return CudaArray(self._device, self.address, shape, self.dtype, self)

    def write(self, array: np.ndarray) -> None:
        staging_of(self._device).send(self.address, array)

    def read_later(self) -> Callable[[], np.ndarray]:
        return staging_of(self._device).fetch(np.empty(self.shape, self.dtype), self.address)

    def gpu_free_bytes(self) -> int:
        return int(self._device.cudart.cudaMemGetInfo()[1])

    def __dlpack__(self, **options: Any) -> object:
        device = self.__dlpack_device__()
        if options.get("copy") or tuple(options.get("dl_device") or device) != device:
            raise BufferError("this array can only be shared on its GPU; call numpy() for a copy.")
        self._device.synchronize()  # Then it is ready for any stream.
        return dlpack.export(dlpack.Layout(self.address, self.shape, self.dtype), device, self)

    def __dlpack_device__(self) -> tuple[int, int]:
        return dlpack.CUDA, self._device.index


class Pool:
    """Gives the lowest free address of a size, so that a loop's addresses repeat and it replays."""

    def __init__(self, device: Device) -> None:
        self.device = device
        self._free: defaultdict[int, list[Allocation]] = defaultdict(list)

    def empty(self, shape: Sequence[int], dtype: np.dtype, what: str) -> CudaArray:
        size = _size_class(math.prod(shape) * dtype.itemsize)
        if free := self._free[size]:
            allocation = min(free, key=lambda candidate: candidate.address)
            free.remove(allocation)
        else:
            allocation = self.allocate(size, what)
        array = CudaArray(self.device, allocation.address, shape, dtype, allocation)
        weakref.finalize(array, free.append, allocation).atexit = False
        return array

    def allocate(self, size: int, what: str) -> Allocation:
        """Memory that goes back to the system, not to the pool."""
        return self._with_room(lambda: self.device.allocate(size, what))

    def require(self, size: int, what: str) -> None:
        self._with_room(lambda: self.device.require(size, what))

    def trim(self) -> None:
        for free in self._free.values():
            free.clear()

    def upload(self, value: Any, dtype: np.dtype, name: str) -> CudaArray:
        if host_arrays.is_dlpack(value) and not isinstance(value, CudaArray):
            value = self._share(value, name)
        if isinstance(value, CudaArray) and value.dtype == dtype:
            if value.address % ALIGNMENT == 0:
                return value
            aligned = self.empty(value.shape, dtype, name)
            self.device.copy(aligned.address, value.address, value.size_bytes)
            return aligned
        host = host_arrays.cast(value, dtype, name)  # We have no kernel that casts.
        array = self.empty(host.shape, dtype, name)
        self.device.copy(array.address, host.ctypes.data, host.nbytes)
        self.device.synchronize()
        return array

    def _with_room(self, attempt: Callable[[], _Result]) -> _Result:
        with contextlib.suppress(OutOfMemory):
            return attempt()
        gc.collect()  # A backend and its graphs form a cycle, so a dropped one may hold memory.
        self.trim()
        return attempt()

    def _share(self, tensor: Any, name: str) -> CudaArray | np.ndarray:
        """A view if the tensor is the host's, or dense on our GPU. Otherwise a copy on the host."""
        try:
            tensor = tensor.detach() if hasattr(tensor, "detach") else tensor
            kind, index = tensor.__dlpack_device__()
            if kind in (dlpack.CPU, dlpack.CUDA_HOST):
                capsule = tensor.__dlpack__()
                return dlpack.read(capsule).view(capsule)
            if kind not in (dlpack.CUDA, dlpack.CUDA_MANAGED) or index != self.device.index:
                raise Error(f"{name} is on another device than the engine. Move it to its GPU.")
            with self.device.turn:
                capsule = tensor.__dlpack__(stream=self.device.stream)
            layout = dlpack.read(capsule)
        except (BufferError, RuntimeError, TypeError, ValueError) as error:
            raise host_arrays.not_numbers(name, error) from None
        if not layout.view().flags.c_contiguous:
            return self._download_strided(layout)
        array = CudaArray(self.device, layout.address, layout.shape, layout.dtype, capsule)
        # Its producer may reuse the memory at once, on a stream that does not wait for ours.
        self.device.outlast(array, lambda: capsule)
        return array

    def _download_strided(self, layout: dlpack.Layout) -> np.ndarray:
        low, high = np.lib.array_utils.byte_bounds(layout.view())
        span = CudaArray(self.device, low, [high - low], np.dtype(np.uint8), None).numpy()
        address = span.ctypes.data + layout.address - low
        return dataclasses.replace(layout, address=address).view(span)


def _size_class(size: int) -> int:
    """Eight sizes to each doubling, so that near sizes share buffers and little is wasted."""
    step = max(ALIGNMENT, (1 << size.bit_length()) // 16)
    return max(1, -(-size // step)) * step
