"""Engines for the parts that have one, and the backend `cuda` for the rest."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from thor_trt.bundle.manifest import Manifest
from thor_trt.runtime.backend import Backend, DeviceArray, Graph, Shapes
from thor_trt.runtime.trt.backend import TensorRtBackend


class MixedBackend(TensorRtBackend):
    """`other` runs its own parts, which need no engine. Callers see only the engines' arrays."""

    def __init__(self, folder: Path, manifest: Manifest, other: Backend) -> None:
        super().__init__(folder, manifest, without=other.parts)
        self.name = f"tensorrt+{other.name}"
        self._other = other

    def check(self, part: str, shapes: Shapes) -> None:
        if part not in self._other.parts:
            super().check(part, shapes)

    def built_for(self, part: str, name: str) -> list[tuple[int, ...]]:
        return [] if part in self._other.parts else super().built_for(part, name)

    def _load(self, part: str) -> Graph:
        if part in self._other.parts:
            self._pool.trim()  # The other backend cannot use our idle buffers.
            return _GuestGraph(self, part, self._other.open(part))
        return super()._load(part)

    def _unload(self, graph: Any) -> None:
        if isinstance(graph, _GuestGraph):
            self._other.close(graph.part)
        else:
            super()._unload(graph)


class _GuestGraph(Graph):
    """Another backend's graph, on our arrays. They cross by DLPack, so a state stays in place."""

    def __init__(self, backend: Backend, part: str, graph: Graph) -> None:
        super().__init__(backend, graph.inputs, graph.outputs, graph.states)
        self.part, self._graph, self.weights = part, graph, graph.weights

    def adjustable(self, name: str, rows: int = 0) -> DeviceArray:
        return self._graph.adjustable(name, rows)

    def _prepare(
        self, inputs: Mapping[str, DeviceArray], outputs: Sequence[str], updated: Mapping[str, str]
    ) -> Callable[[], dict[str, DeviceArray]]:
        ours, theirs = self.backend, self._graph.backend
        views = {name: theirs.upload(x, x.dtype, name=name) for name, x in inputs.items()}
        run = self._graph.bind(views, outputs, in_place=list(updated.values()))

        def call() -> dict[str, DeviceArray]:
            # Each backend has its own stream, and a bound call passes no DLPack handshake again.
            ours.synchronize()
            try:
                results = run()
            finally:
                theirs.synchronize()
            return {name: ours.upload(x, x.dtype, name=name) for name, x in results.items()}

        return call
