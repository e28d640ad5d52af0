"""Stands in for `cuda.bindings.runtime` on a CPU.

Work runs only when the host waits for it, the latest that CUDA allows, so a missing wait
shows. New memory holds NaNs, and every access must lie inside a live allocation.
"""

import bisect
import collections
import ctypes
import itertools
from enum import IntEnum

import numpy as np

from thor_trt.runtime.backend import collector_paused

_STREAM = 0x5EA
_ALIGNMENT = 256


class FakeCuda:
    cudaError_t = IntEnum(
        "cudaError_t",
        {
            "cudaSuccess": 0,
            "cudaErrorMemoryAllocation": 2,
            "cudaErrorNoDevice": 100,
            "cudaErrorNotReady": 600,
        },
    )
    cudaMemcpyKind = IntEnum("cudaMemcpyKind", {"cudaMemcpyDefault": 4})
    cudaStreamCaptureMode = IntEnum(
        "cudaStreamCaptureMode", {"cudaStreamCaptureModeThreadLocal": 1}
    )
    cudaStreamNonBlocking, cudaEventDisableTiming = 1, 2

    def __init__(self):
        self.capacity = 1 << 32
        self.counts, self.waits = collections.Counter(), collections.Counter()
        self.allocations = {}
        self._freed = []  # Kept, so that no address comes back and a stale one is always seen.
        self._queue, self._capture, self._graphs = [], None, {}
        self._pinned, self._pending_events = {}, collections.Counter()
        self._handles = itertools.count(1)
        self._ok = self.cudaError_t.cudaSuccess

    def memory(self, address, size):
        starts = sorted(self.allocations)
        start = starts[bisect.bisect(starts, address) - 1]
        block = self.allocations[start]
        assert start <= address <= address + size <= start + len(block), "outside device memory"
        return block[address - start : address - start + size]

    def enqueue(self, stream, work):
        assert stream == _STREAM
        (self._queue if self._capture is None else self._capture).append(work)

    def used_bytes(self):
        return sum(map(len, self.allocations.values()))

    def cudaGetDevice(self):
        return self._ok, 0

    def cudaGetLastError(self):
        return (self._ok,)

    def cudaMemGetInfo(self):
        return self._ok, self.capacity - self.used_bytes(), self.capacity

    def cudaMalloc(self, size):
        assert self._capture is None and size > 0
        self.counts["allocations"] += 1
        if self.used_bytes() + size > self.capacity:
            return self.cudaError_t.cudaErrorMemoryAllocation, None
        block = np.full(size + _ALIGNMENT, 0xFF, np.uint8)
        block = block[-block.ctypes.data % _ALIGNMENT :][:size]
        self.allocations[block.ctypes.data] = block
        return self._ok, block.ctypes.data

    def cudaFree(self, devPtr):
        self._freed.append(self.allocations.pop(devPtr))
        return (self._ok,)

    def cudaMallocHost(self, size):
        block = np.full(size, 0xFF, np.uint8)
        self._pinned[block.ctypes.data] = block
        return self._ok, block.ctypes.data

    def cudaFreeHost(self, ptr):
        del self._pinned[ptr]
        return (self._ok,)

    def cudaEventCreateWithFlags(self, flags):
        return self._ok, next(self._handles)

    def cudaEventDestroy(self, event):
        return (self._ok,)

    def cudaEventRecord(self, event, stream):
        assert self._capture is None
        self._pending_events[event] += 1
        self.enqueue(stream, lambda: self._pending_events.subtract([event]))
        return (self._ok,)

    def cudaEventQuery(self, event):
        return (self.cudaError_t.cudaErrorNotReady if self._pending_events[event] else self._ok,)

    def cudaEventSynchronize(self, event):
        self.waits["event"] += 1
        self._run_while(lambda: self._pending_events[event])
        return (self._ok,)

    def cudaMemcpyAsync(self, dst, src, count, kind, stream):
        ends = [address for address in (dst, src) if self._was_allocated(address)]
        assert ends, "neither address is the device's"
        self.counts["device copies" if len(ends) == 2 else "host copies"] += 1

        def work():
            for address in ends:
                self.memory(address, count)
            ctypes.memmove(dst, src, count)

        self.enqueue(stream, work)
        return (self._ok,)

    def cudaMemsetAsync(self, devPtr, value, count, stream):
        self.enqueue(stream, lambda: self.memory(devPtr, count).fill(value))
        return (self._ok,)

    def cudaStreamCreateWithFlags(self, flags):
        return self._ok, _STREAM

    def cudaStreamSynchronize(self, stream):
        assert stream == _STREAM and self._capture is None
        self.waits["stream"] += 1
        self._run_while(lambda: self._queue)
        return (self._ok,)

    def cudaStreamIsCapturing(self, stream):
        return self._ok, self._capture is not None

    def cudaStreamBeginCapture(self, stream, mode):
        assert stream == _STREAM and self._capture is None
        self._capture = []
        return (self._ok,)

    def cudaStreamEndCapture(self, stream):
        handle = next(self._handles)
        self._graphs[handle], self._capture = list(self._capture), None
        return self._ok, handle

    def cudaGraphInstantiate(self, graph, flags):
        handle = next(self._handles)
        self._graphs[handle] = self._graphs[graph]
        self.counts["captures"] += 1
        return self._ok, handle

    def cudaGraphLaunch(self, graphExec, stream):
        self.counts["replays"] += 1
        for work in self._graphs[graphExec]:
            self.enqueue(stream, work)
        return (self._ok,)

    def cudaGraphDestroy(self, graph):
        del self._graphs[graph]
        return (self._ok,)

    def cudaGraphExecDestroy(self, graphExec):
        return self.cudaGraphDestroy(graphExec)

    def _run_while(self, waiting):
        # A finaliser that synchronised in the middle of some work would run the next too early.
        with collector_paused():
            while waiting():
                self._queue.pop(0)()

    def _was_allocated(self, address):
        blocks = itertools.chain(self.allocations.values(), self._freed)
        return any(0 <= address - block.ctypes.data < len(block) for block in blocks)
