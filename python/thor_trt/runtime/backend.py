"""The one interface of all backends. Pipelines are NumPy code over it. Imports no torch."""

from __future__ import annotations

import contextlib
import gc
import threading
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from thor_trt.bundle.ports import Port, next_state
from thor_trt.contracts import Op
from thor_trt.errors import Error
from thor_trt.machine import gpu_driver, host_memory

Shapes = Mapping[str, Sequence[int]]


class DeviceArray(ABC):
    """A dense array in a backend's memory, which is freed with its last reference."""

    shape: tuple[int, ...]
    dtype: np.dtype

    @abstractmethod
    def numpy(self) -> np.ndarray:
        """A copy on the host. It waits for the work that writes the array."""

    @abstractmethod
    def __getitem__(self, rows: slice) -> DeviceArray:
        """A view of `start:stop` along the first axis."""

    @abstractmethod
    def reshape(self, shape: Sequence[int]) -> DeviceArray:
        """A view of the same elements."""

    @abstractmethod
    def write(self, array: np.ndarray) -> None:
        """`Backend.copy` with no checks and no wait, for a dense array of this shape and type.

        It may be changed at once.
        """

    @abstractmethod
    def read_later(self) -> Callable[[], np.ndarray]:
        """Enqueues a copy to the host. Call the result once: it waits for no later work."""

    @abstractmethod
    def gpu_free_bytes(self) -> int | None:
        """Of the GPU that holds this array, if one does."""

    @abstractmethod
    def __dlpack__(self, **options: Any) -> object: ...

    @abstractmethod
    def __dlpack_device__(self) -> tuple[int, int]: ...

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> np.ndarray:
        return self.numpy() if dtype is None else self.numpy().astype(dtype)


class Graph(ABC):
    """A part of a bundle, ready to run. Call it from one thread at a time."""

    def __init__(
        self,
        backend: Backend,
        inputs: Mapping[str, Port],
        outputs: Mapping[str, Port],
        states: Collection[str],
    ) -> None:
        self.backend = backend
        self.inputs = dict(inputs)
        self.outputs = dict(outputs)
        self.states = list(states)  # The inputs that a plugin can update in place.
        self.weights: Mapping[str, Port] = {}  # As the bundle stores them.
        self._checked_shapes: Shapes = {}

    def adjustable(self, name: str, rows: int = 0) -> DeviceArray:
        """One of the weights of `bundle.adjustable`. Later calls see what is written to it.

        If it has fewer than `rows`, zeros take its place, and the graph's captures are made anew.
        """
        raise Error(f"this part has no adjustable weight {name!r}.")

    def largest(self, size: str) -> int | None:
        """The most that the dynamic size of this name may be. Only an engine has a limit."""
        return None

    def check(self, shapes: Shapes) -> None:
        """Raises Error unless the graph takes these shapes, of some of its inputs or of all."""
        self._check_names(shapes, self.inputs, "input")
        sizes: dict[str, int] = {}
        for name, shape in shapes.items():
            wanted = self.inputs[name].shape
            fits = len(shape) == len(wanted) and all(
                _fits(size, x, sizes) for size, x in zip(shape, wanted, strict=True)
            )
            if not fits:
                raise Error(
                    f"{name} has the shape {list(shape)}; give [{', '.join(map(str, wanted))}], "
                    "with no size of 0 and with equal sizes wherever the inputs share a name."
                )

    def run(
        self,
        inputs: Mapping[str, Any],
        outputs: Sequence[str] | None = None,
        *,
        in_place: Collection[str] = (),
    ) -> dict[str, DeviceArray]:
        """Enqueues the graph once, and gives `outputs` (by default all) as new arrays.

        `inputs` holds whatever `Backend.upload` takes. Each input X named in `in_place` must be a
        DeviceArray of the graph's type; it is overwritten with the output `next_X`, whether or
        not that is asked for. On a GPU, the second call with the same shapes and states captures
        a CUDA graph, and later ones replay it.
        """
        return self.bind(inputs, outputs, in_place=in_place)()

    def bind(
        self,
        inputs: Mapping[str, Any],
        outputs: Sequence[str] | None = None,
        *,
        in_place: Collection[str] = (),
    ) -> Callable[[], dict[str, DeviceArray]]:
        """`run`, checked once for many calls. Between them, `Backend.copy` can refill inputs."""
        outputs = list(self.outputs if outputs is None else outputs)
        self._check_names(inputs, self.inputs, "input")
        self._check_names(outputs, self.outputs, "output")
        self._check_names(in_place, self.states, "state")
        if missing := [name for name in self.inputs if inputs.get(name) is None]:
            raise Error(f"this part also needs {' and '.join(missing)}.")
        arrays = {
            name: self.backend.upload(inputs[name], port.dtype, name=name)
            for name, port in self.inputs.items()
        }
        if copied := [name for name in in_place if arrays[name] is not inputs[name]]:
            raise Error(
                f"{copied[0]} cannot be updated in place: it must be this backend's own array, "
                f"of the type {self.inputs[copied[0]].dtype}."
            )
        shapes = {name: array.shape for name, array in arrays.items()}
        if shapes != self._checked_shapes:  # A decoder has about a hundred inputs.
            self.check(shapes)
            self._checked_shapes = shapes
        updated = {next_state(name): name for name in in_place}
        run = self._prepare(arrays, [name for name in outputs if name not in updated], updated)

        def call() -> dict[str, DeviceArray]:
            results = run()
            return {x: arrays[updated[x]] if x in updated else results[x] for x in outputs}

        return call

    @abstractmethod
    def _prepare(
        self, inputs: Mapping[str, Any], outputs: Sequence[str], updated: Mapping[str, str]
    ) -> Callable[[], Mapping[str, DeviceArray]]:
        """A call on checked DeviceArrays. `updated` maps other outputs to their inputs.

        The GPU idles while a decode step starts, so what can be done once is done here. The call
        must not keep a closed part's weights alive.
        """

    @staticmethod
    def _check_names(names: Collection[str], known: Collection[str], kind: str) -> None:
        if unknown := set(names).difference(known):
            raise Error(
                f"this part has no {kind} {min(unknown)!r}; it has {', '.join(known) or 'none'}."
            )


def _fits(size: int, wanted: int | str, named: dict[str, int]) -> bool:
    """`named` gathers the values of the dynamic sizes."""
    if isinstance(wanted, int):
        return size == wanted
    zoom, _, name = wanted.rpartition("*")
    factor = int(zoom) if zoom.isdecimal() else 1
    return size > 0 and size == factor * named.setdefault(name, size // factor)


class Backend(ABC):
    """Runs the parts of one bundle. All its work is done in the order of the calls."""

    name: str

    def __init__(self, parts: Collection[str]) -> None:
        self.parts = list(parts)
        self.require_unchanged: Callable[[], None] = lambda: None  # An `integrity.Watch`.
        self.lock = threading.RLock()  # For callers in many threads: the parts share buffers.
        self._graphs: dict[str, Graph] = {}

    def open(self, part: str) -> Graph:
        """Loads the part, unless it is open already."""
        if part not in self._graphs:
            self.require_unchanged()
            try:
                graph = self._load(self._known(part))
            finally:  # An export that ends during the load is the cause of any failure, too.
                self.require_unchanged()
            self._graphs[part] = graph
        return self._graphs[part]

    def close(self, part: str) -> None:
        """Frees the part's memory, if it is open. A Graph of it must not be run again."""
        if part in self._graphs:
            self._unload(self._graphs.pop(part))

    def close_all(self) -> None:
        for part in list(self._graphs):
            self.close(part)

    def close_with(self, owner: object) -> None:
        """A backend and its graphs form a cycle, which would keep the weights past `del owner`."""
        weakref.finalize(owner, self.close_all).atexit = False

    def check(self, part: str, shapes: Shapes) -> None:
        """Raises Error if no profile of the part's engine takes `shapes`. It loads nothing."""
        return None

    def built_for(self, part: str, name: str) -> list[tuple[int, ...]]:
        """An input's shape as each profile of the part's engine is tuned. It loads nothing."""
        return []

    @abstractmethod
    def zeros(self, shape: Sequence[int], dtype: DTypeLike) -> DeviceArray:
        """Raises OutOfMemory if there is no room."""

    @abstractmethod
    def upload(self, array: Any, dtype: DTypeLike, *, name: str = "the array") -> DeviceArray:
        """`array` as `dtype`: a number, a list, a NumPy array, a DLPack tensor or a DeviceArray.

        What is already dense, of that type and on the device is shared, not copied. Floats never
        become integers. `name` is for errors.
        """

    def copy(self, destination: DeviceArray, source: Any) -> None:
        """Overwrites `destination` with `source`: whatever `upload` takes, in the same shape."""
        source = self.upload(source, destination.dtype)
        if source.shape != destination.shape:
            raise Error(f"cannot copy the shape {source.shape} to the shape {destination.shape}.")
        self._copy(destination, source)

    @abstractmethod
    def launch(self, op: Op, tensors: Sequence[Any]) -> None:
        """Enqueues one op on this backend's arrays: its inputs, and then its outputs."""

    def free_bytes(self) -> int:
        """How much more `zeros` could give."""
        on_gpu = (
            None if gpu_driver.shares_host_memory() else self.zeros([1], np.int32).gpu_free_bytes()
        )
        if on_gpu is not None:
            return on_gpu
        return memory.available if (memory := host_memory.measure()) else 0

    @abstractmethod
    def synchronize(self) -> None:
        """Waits for all the work so far."""

    def _known(self, part: str) -> str:
        if part not in self.parts:
            raise Error(f"the bundle has no part {part!r}; it has {', '.join(self.parts)}.")
        return part

    @abstractmethod
    def _load(self, part: str) -> Graph: ...

    @abstractmethod
    def _unload(self, graph: Any) -> None: ...

    @abstractmethod
    def _copy(self, destination: Any, source: Any) -> None: ...


@contextlib.contextmanager
def collector_paused() -> Iterator[None]:
    """For a CUDA graph's capture, which a finaliser that waits or frees memory would break."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
