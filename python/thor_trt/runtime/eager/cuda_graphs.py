"""Replay a graph runner from CUDA graphs, one for each set of input shapes."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Collection, Hashable, Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from thor_trt.runtime.backend import collector_paused
from thor_trt.runtime.eager.graph_runner import GraphRunner
from thor_trt.runtime.recent_calls import RecentCalls, is_step

_REMEMBERED_CALLS = 16  # Besides steps. Each capture holds a copy of its inputs and outputs.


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


class CallKind(NamedTuple):
    """Calls of one kind share a capture."""

    tensors: frozenset[Hashable]  # Unlike a tuple, a frozenset is hashed only once.
    is_step: bool


def kind_of_call(runner: GraphRunner, inputs: Mapping[str, Tensor]) -> CallKind:
    states, shapes = set(runner.states), {name: inputs[name].shape for name in runner.inputs}
    tensors = ((x, shape, x in states and inputs[x].data_ptr()) for x, shape in shapes.items())
    return CallKind(frozenset(tensors), is_step(shapes, states))


@dataclass(frozen=True)
class _Capture:
    graph: torch.cuda.CUDAGraph
    inputs: dict[str, Tensor]
    outputs: dict[str, Tensor]


def _copy_all(targets: Mapping[str, Tensor], sources: Mapping[str, Tensor]) -> None:
    """A step's integers take one launch, which tensors of several types could not share."""
    integers = [name for name, x in targets.items() if x.dtype == torch.int32]
    if integers:
        torch._foreach_copy_([targets[x] for x in integers], [sources[x] for x in integers])
    for name in targets.keys() - integers:
        targets[name].copy_(sources[name])


class Replayer:
    """Runs a kind of call plainly the first time, captures it the second, and then replays it.

    The plain run lets cuBLAS and the kernels set themselves up, which a capture forbids. A capture
    computes nothing, so each call advances a state once. The captures share their activation
    memory.
    """

    def __init__(self) -> None:
        self._calls = RecentCalls[tuple[GraphRunner, CallKind], _Capture](_REMEMBERED_CALLS)

    @_take_turn()
    def run(
        self, runner: GraphRunner, inputs: Mapping[str, Tensor], kind: CallKind | None = None
    ) -> dict[str, Tensor]:
        """A caller that repeats a call can keep its `kind`."""
        kind = kind or kind_of_call(runner, inputs)
        key = (runner, kind)
        if key not in self._calls:
            outputs = runner(inputs)
            self._calls.add(key, None, step=kind.is_step)
            return outputs
        capture = self._calls.pop(key) or self._capture(runner, inputs)
        self._calls.add(key, capture, step=kind.is_step)
        _copy_all(capture.inputs, inputs)
        capture.graph.replay()
        outputs = {name: torch.empty_like(buffer) for name, buffer in capture.outputs.items()}
        _copy_all(outputs, capture.outputs)
        return outputs

    def forget(self, runners: Collection[GraphRunner]) -> None:
        for key in self._calls:
            if key[0] in runners:
                self._calls.pop(key)

    def _capture(self, runner: GraphRunner, example: Mapping[str, Tensor]) -> _Capture:
        inputs = {x: torch.empty_like(example[x]) for x in runner.inputs if x not in runner.states}
        # A pool ends with its last graph, so it is taken from one that lives.
        pool = next((call.graph.pool() for call in self._calls.captures()), None)
        graph = torch.cuda.CUDAGraph()
        # In this mode other threads may go on allocating and copying.
        capture = torch.cuda.graph(graph, pool=pool, capture_error_mode="thread_local")
        with collector_paused(), capture:
            outputs = runner({**example, **inputs})
        return _Capture(graph, inputs, outputs)
