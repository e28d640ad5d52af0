"""Replay a graph runner from CUDA graphs, one for each set of input shapes."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Collection, Hashable, Iterator, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from thor_trt.runtime.backend import collector_paused
from thor_trt.runtime.eager.graph_runner import GraphRunner

_REMEMBERED_CALLS = 16  # Each capture holds a copy of its inputs and outputs.


# Replayers take turns, on the host and on the GPU. torch captures every graph on one stream, so
# they share cuBLAS's workspace, and neither a capture nor a trim of its cache may meet a capture.
_turn = threading.RLock()
_last_stream: torch.cuda.Stream | None = None


@contextlib.contextmanager
def _take_turn() -> Iterator[None]:
    global _last_stream
    with _turn:
        stream = torch.cuda.current_stream()
        if _last_stream is not None and stream != _last_stream:
            stream.wait_stream(_last_stream)
        _last_stream = stream
        yield


def release_unused_memory() -> None:
    with _turn:
        torch.cuda.empty_cache()


def kind_of_call(runner: GraphRunner, inputs: Mapping[str, Tensor]) -> Hashable:
    """Calls of one kind share a capture. Unlike a tuple, a frozenset is hashed only once."""
    states = set(runner.states)
    return frozenset(
        (name, inputs[name].shape, name in states and inputs[name].data_ptr())
        for name in runner.inputs
    )


@dataclass(frozen=True)
class _Capture:
    graph: torch.cuda.CUDAGraph
    inputs: dict[str, Tensor]
    outputs: dict[str, Tensor]


class Replayer:
    """Runs a kind of call plainly the first time, captures it the second, and then replays it.

    The plain run lets cuBLAS and the kernels set themselves up, which a capture forbids. A capture
    computes nothing, so each call advances a state once. The captures share their activation
    memory.
    """

    def __init__(self) -> None:
        self._calls: dict[tuple[GraphRunner, Hashable], _Capture | None] = {}  # Oldest first.

    @_take_turn()
    def run(
        self, runner: GraphRunner, inputs: Mapping[str, Tensor], kind: Hashable = None
    ) -> dict[str, Tensor]:
        """A caller that repeats a call can keep its `kind`."""
        key = (runner, kind or kind_of_call(runner, inputs))
        if key not in self._calls:
            outputs = runner(inputs)
            self._calls[key] = None
            if len(self._calls) > _REMEMBERED_CALLS:
                del self._calls[next(iter(self._calls))]
            return outputs
        capture = self._calls[key] = self._calls.pop(key) or self._capture(runner, inputs)
        if capture.inputs:  # One launch for all.
            torch._foreach_copy_(list(capture.inputs.values()), [inputs[x] for x in capture.inputs])
        capture.graph.replay()
        return {name: buffer.clone() for name, buffer in capture.outputs.items()}

    def forget(self, runners: Collection[GraphRunner]) -> None:
        self._calls = {key: call for key, call in self._calls.items() if key[0] not in runners}

    def _capture(self, runner: GraphRunner, example: Mapping[str, Tensor]) -> _Capture:
        inputs = {x: torch.empty_like(example[x]) for x in runner.inputs if x not in runner.states}
        # A pool ends with its last graph, so it is taken from one that lives.
        pool = next((call.graph.pool() for call in self._calls.values() if call), None)
        graph = torch.cuda.CUDAGraph()
        # In this mode other threads may go on allocating and copying.
        capture = torch.cuda.graph(graph, pool=pool, capture_error_mode="thread_local")
        with collector_paused(), capture:
            outputs = runner({**example, **inputs})
        return _Capture(graph, inputs, outputs)
