"""The CUDA runtime through cuda-python: one stream, memory, copies and graphs."""

from __future__ import annotations

import functools
import importlib
import threading
import weakref
from collections.abc import Callable
from types import ModuleType
from typing import Any

from thor_trt.errors import Error, OutOfMemory, amount
from thor_trt.machine import gpu_driver, host_memory
from thor_trt.runtime.backend import collector_paused

ALIGNMENT = 256  # What TensorRT asks of every address, and what cudaMalloc gives.
_WORTH_CHECKING = 1 << 26  # Bytes.


class Device:
    """All work goes to one stream, so a buffer can be reused as soon as it is given back."""

    def __init__(self, cudart: ModuleType) -> None:
        self.cudart = cudart
        # Held for every use of the stream, or a capture would take in another thread's work.
        self.turn = threading.RLock()
        self.stream = int(
            self.value(cudart.cudaStreamCreateWithFlags(cudart.cudaStreamNonBlocking))
        )
        self.index = int(self.value(cudart.cudaGetDevice()))
        self._allocations: weakref.WeakSet[Allocation] = weakref.WeakSet()

    def require(self, size: int, what: str) -> None:
        """Raises OutOfMemory. Where memory is shared, taking too much can end the process."""
        advice = "Close other programs, or use a smaller model, size or context."
        if gpu_driver.shares_host_memory():
            with self.turn:
                held = sum(allocation.size for allocation in self._allocations)
            host_memory.require(size, what, advice, held=held)
        elif size > (free := self.value(self.cudart.cudaMemGetInfo())):
            raise OutOfMemory(
                f"{what} needs at least {amount(size)} of memory, and the GPU has "
                f"{amount(free)} free. {advice}"
            )

    def allocate(self, size: int, what: str) -> Allocation:
        if size >= _WORTH_CHECKING:
            self.require(size, what)
        address = int(self.value(self.cudart.cudaMalloc(max(size, 1))))
        allocation = Allocation(address, size)
        with self.turn:
            self._allocations.add(allocation)
        self.outlast(allocation, lambda: self.cudart.cudaFree(address))
        return allocation

    def copy(self, destination: int, source: int, size: int) -> None:
        """If either address is the host's, synchronise before that memory is touched or freed."""
        kind = self.cudart.cudaMemcpyKind.cudaMemcpyDefault
        with self.turn:
            self.value(self.cudart.cudaMemcpyAsync(destination, source, size, kind, self.stream))

    def clear(self, address: int, size: int) -> None:
        with self.turn:
            self.value(self.cudart.cudaMemsetAsync(address, 0, size, self.stream))

    def synchronize(self) -> None:
        with self.turn:
            self.value(self.cudart.cudaStreamSynchronize(self.stream))

    def capture(self, enqueue: Callable[[], bool]) -> Callable[[], None] | None:
        """What replays the work of `enqueue`, which is not done now. None if it cannot be."""
        cudart = self.cudart
        mode = cudart.cudaStreamCaptureMode.cudaStreamCaptureModeThreadLocal
        with self.turn, collector_paused():
            self.value(cudart.cudaStreamBeginCapture(self.stream, mode))
            try:
                enqueued = enqueue()
            finally:
                status, graph = cudart.cudaStreamEndCapture(self.stream)
        if status != cudart.cudaError_t.cudaSuccess:
            cudart.cudaGetLastError()  # Clears it.
            return None
        try:
            if not enqueued:
                return None
            executable = self.value(cudart.cudaGraphInstantiate(graph, 0))
        finally:
            cudart.cudaGraphDestroy(graph)

        def replay() -> None:
            with self.turn:
                self.value(cudart.cudaGraphLaunch(executable, self.stream))

        self.outlast(replay, lambda: cudart.cudaGraphExecDestroy(executable))
        return replay

    def outlast(self, user: object, release: Callable[[], object] = lambda: None) -> None:
        """When `user` is dropped, waits for the stream, which may still be using what it holds."""

        def finish() -> None:
            # A finaliser cannot raise. A fault of the GPU's lasts, so the next call reports it.
            with self.turn:
                self.cudart.cudaStreamSynchronize(self.stream)
                release()

        weakref.finalize(user, finish).atexit = False

    def value(self, result: tuple[Any, ...]) -> Any:
        """Every call gives a status, and then its values."""
        status, *values = result
        if status == self.cudart.cudaError_t.cudaSuccess:
            return values[0] if values else None
        self.cudart.cudaGetLastError()
        if status == self.cudart.cudaError_t.cudaErrorMemoryAllocation:
            raise OutOfMemory("the GPU is out of memory. Free some, or ask for a smaller size.")
        raise Error(
            f"CUDA failed with {status.name}. Check the GPU and its driver with nvidia-smi."
        )


class Allocation:
    """Device memory that is freed with this object."""

    def __init__(self, address: int, size: int) -> None:
        self.address, self.size = address, size


@functools.cache
def open_device() -> Device:
    try:
        cudart = importlib.import_module("cuda.bindings.runtime")
    except ImportError as error:
        raise Error(
            f"cuda-python cannot be imported ({error}). Run `pip install cuda-python`."
        ) from error
    try:
        return Device(cudart)
    except RuntimeError as error:  # How cuda-python reports a library that it cannot find.
        raise Error(f"CUDA did not start ({error}). It needs a GPU and its driver.") from error
