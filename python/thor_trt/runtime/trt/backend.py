"""The backend `tensorrt`: a bundle's engines, with their weights and activation memory."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from numpy.typing import DTypeLike

from thor_trt.bundle import adjustable, bound_weights
from thor_trt.bundle.manifest import Binding, Manifest
from thor_trt.bundle.onnx_files import (
    has_plugins,
    initializer_ports,
    ports,
    read_model,
    runs_at_many_sizes,
    shared_weights,
    states,
)
from thor_trt.bundle.ports import Port
from thor_trt.contracts import Op
from thor_trt.errors import Error
from thor_trt.machine import host_memory
from thor_trt.runtime.backend import Backend, Graph, Shapes
from thor_trt.runtime.launches import Launch
from thor_trt.runtime.recent_calls import is_step
from thor_trt.runtime.trt import installation, plan_file, records
from thor_trt.runtime.trt.arrays import CudaArray, Pool
from thor_trt.runtime.trt.device import ALIGNMENT, Allocation, open_device
from thor_trt.runtime.trt.executor import Executor


def unusable_engines(folder: Path, manifest: Manifest) -> dict[str, records.Stale]:
    """Why each such part has no engine that suits the bundle and this machine."""
    found = {}
    for part in manifest["parts"]:
        try:
            _checked_record(records.PartPaths.of(folder, manifest, part))
        except records.Stale as reason:
            found[part] = reason
    return found


def _checked_record(paths: records.PartPaths) -> records.Record:
    record = records.read(paths)
    trt = installation.import_tensorrt()
    machine = installation.describe(trt, plugins="plugin library" in record.machine)
    records.check_machine(paths, record, machine)
    return record


class TensorRtBackend(Backend):
    """Raises Error unless every part, but those `without`, has an engine that can be used."""

    name = "tensorrt"

    def __init__(self, folder: Path, manifest: Manifest, without: Collection[str] = ()) -> None:
        super().__init__(manifest["parts"])
        parts = (part for part in self.parts if part not in without)
        self._paths = {part: records.PartPaths.of(folder, manifest, part) for part in parts}
        self._records = {part: _checked_record(paths) for part, paths in self._paths.items()}
        self._trt = installation.import_tensorrt()
        self._device = open_device()
        self._pool = Pool(self._device)
        self._activations: Allocation | None = None
        self._shared = weakref.WeakValueDictionary[tuple[object, ...], Allocation]()  # By place.
        self._launches = functools.cache(Launch)

    def check(self, part: str, shapes: Shapes) -> None:
        self._profile(part, shapes)

    def built_for(self, part: str, name: str) -> list[tuple[int, ...]]:
        return [profile.optimum[name] for profile in self._records[self._known(part)].profiles]

    def zeros(self, shape: Sequence[int], dtype: DTypeLike) -> CudaArray:
        array = self._pool.empty(shape, np.dtype(dtype), f"an array of the shape {list(shape)}")
        self._device.clear(array.address, array.size_bytes)
        return array

    def upload(self, array: Any, dtype: DTypeLike, *, name: str = "the array") -> CudaArray:
        return self._pool.upload(array, np.dtype(dtype), name)

    def launch(self, op: Op, tensors: Sequence[CudaArray]) -> None:
        launch = self._launches(op, tuple(x.shape for x in tensors))
        workspace = self._pool.empty([launch.workspace_bytes], np.dtype(np.int8), "a workspace")
        with self._device.turn:
            launch([x.address for x in tensors], workspace.address, self._device.stream)

    def synchronize(self) -> None:
        self._device.synchronize()

    def _copy(self, destination: CudaArray, source: CudaArray) -> None:
        self._device.copy(destination.address, source.address, source.size_bytes)

    def _load(self, part: str) -> Graph:
        trt, paths = self._trt, self._paths[part]
        # The bundle may have been exported or built again since it was opened.
        record = self._records[part] = records.read(paths, self._records[part])
        model = read_model(paths.onnx)
        bound = {} if record.embeds_weights else bound_weights.bindings(model)
        shared = shared_weights(model)
        places = {
            name: (name, x["file"], x["offset"]) for name, x in bound.items() if name in shared
        }
        size = paths.engine.stat().st_size
        size += sum(
            x["bytes"] for name, x in bound.items() if places.get(name, ()) not in self._shared
        )
        self._pool.require(size, f"loading {paths.engine.name}")
        if has_plugins(model):
            installation.load_plugins(trt)
        engine = plan_file.deserialise(trt, paths.engine)
        host_memory.release_file_cache(paths.engine)
        if engine is None:
            reason = "was refused by TensorRT, whose messages are above"
            raise records.Stale(paths, reason, record.options, delete_first=True)
        inputs = ports(model.graph.input) | {
            name: Port(np.dtype(weight["dtype"]), tuple(weight["shape"]))
            for name, weight in bound.items()
        }
        initializers = model.graph.initializer
        most_rows = adjustable.most_rows(initializers) if record.adjusts else {}
        inputs |= ports(adjustable.as_input(x) for x in initializers if x.name in most_rows)
        outputs = ports(model.graph.output)
        if flaw := plan_file.mismatch(trt, engine, inputs, outputs, record.profiles):
            raise records.Stale(paths, flaw, record.options, delete_first=True)
        own = {
            name: weight
            for name, weight in bound.items()
            if name not in places and name not in most_rows
        }
        memory, addresses = self._read_weights(paths.onnx, own)
        weights = [memory]
        for name, place in places.items():
            memory = (
                self._shared.get(place) or self._read_weights(paths.onnx, {name: bound[name]})[0]
            )
            self._shared[place], addresses[name] = memory, memory.address
            weights.append(memory)
        values = bound_weights.adjustable_values(model, paths.onnx) if record.adjusts else ()
        arrays = {name: self._pool.upload(value, value.dtype, name) for name, value in values}
        addresses |= {name: array.address for name, array in arrays.items()}
        host_memory.release_file_cache(paths.data)
        # If a part runs at many sizes in turn, a new block would end its captures.
        resizes = any(x.tuned for x in record.profiles) and not runs_at_many_sizes(model.graph)
        executor = Executor(
            trt, self._device, engine, addresses, paths.engine.name, resizes=resizes
        )
        for name in (name for name in arrays if arrays[name].shape[0] < most_rows[name]):
            executor.resize_weight(name, arrays[name])
        if not resizes:
            self._activation_memory(executor.activation_bytes())
        return _EngineGraph(self, part, model, executor, weights, arrays)

    def _unload(self, graph: _EngineGraph) -> None:
        self._device.synchronize()
        graph.release()
        self._activations = None  # The parts that remain may need less.
        self._pool.trim()

    def _read_weights(
        self, onnx_path: Path, bound: Mapping[str, Binding]
    ) -> tuple[Allocation, dict[str, int]]:
        offsets, size = {}, 0
        for name, weight in bound.items():
            offsets[name] = size
            size += weight["bytes"] + -weight["bytes"] % ALIGNMENT
        memory = self._pool.allocate(size, f"the weights of {onnx_path.name}")
        addresses = {name: memory.address + offset for name, offset in offsets.items()}
        for name, address in addresses.items():
            for chunk in bound_weights.read_chunks(onnx_path, bound[name]):
                self._device.copy(address, np.frombuffer(chunk, np.uint8).ctypes.data, len(chunk))
                self._device.synchronize()
                address += len(chunk)
            file, offset, size = (bound[name]["file"], bound[name]["offset"], bound[name]["bytes"])
            host_memory.release_file_cache(onnx_path.parent / file, offset, size)
        return memory, addresses

    def _activation_memory(self, size: int) -> Allocation:
        """One block serves every part, since they all run on one stream."""
        if self._activations is None or self._activations.size < size:
            self._activations = None  # Freed before the larger one is made.
            self._activations = self._pool.allocate(size, "the engine's activations")
        return self._activations

    def _profile(self, part: str, shapes: Shapes) -> int:
        """The narrowest that takes the shapes, which is the one tuned nearest to them."""
        profiles = self._records[self._known(part)].profiles
        fitting = [index for index, profile in enumerate(profiles) if profile.takes(shapes)]
        if profiles and not fitting:
            refused = [name for name in shapes if not profiles[0].takes({name: shapes[name]})]
            raise Error(
                f"{part}.engine does not take {refused[0]} of the shape {list(shapes[refused[0]])}"
                f". It was built for: {'; '.join(profile.label for profile in profiles)}. Use one "
                "of those, or run `python -m engines build` with the --size, --frames or "
                "--max-context that you need."
            )
        return min(fitting, key=lambda index: profiles[index].volume(), default=0)


@dataclass(frozen=True)
class _Step:
    """What a decode step of one shape keeps. Its states are the caller's."""

    profile: int
    activation_bytes: int
    inputs: dict[str, CudaArray]
    outputs: dict[str, CudaArray]


class _EngineGraph(Graph):
    backend: TensorRtBackend

    def __init__(
        self,
        backend: TensorRtBackend,
        part: str,
        model: onnx.ModelProto,
        executor: Executor,
        weights: list[Allocation],
        adjustables: dict[str, CudaArray],
    ) -> None:
        graph = model.graph
        super().__init__(backend, ports(graph.input), ports(graph.output), states(graph))
        self._part, self._activation_bytes = part, 0
        self._loaded: tuple[Executor, list[Allocation]] | None = executor, weights
        self.weights, self._adjustables = initializer_ports(graph), adjustables
        self._last_shapes: Shapes | None = None
        self._profile, self._output_shapes = 0, dict[str, tuple[int, ...]]()
        self._steps: dict[Hashable, _Step] = {}

    def adjustable(self, name: str, rows: int = 0) -> CudaArray:
        executor = self._executor()
        if not self.backend._records[self._part].adjusts:
            raise Error(
                f"{self._part}.engine was built with --embed-weights, so it takes no LoRA at run "
                "time. Build it again without that option, or export with --lora."
            )
        array = self._adjustables[name]
        if array.shape[0] < rows:
            self.backend.synchronize()
            self._adjustables[name] = array = self.backend.zeros(
                (rows, *array.shape[1:]), array.dtype
            )
            executor.resize_weight(name, array)
            self._last_shapes, self._steps = None, {}
            self.backend._pool.trim()  # The smaller one.
        return array

    def release(self) -> None:
        self._adjustables = {}
        self._loaded, self._steps = None, {}

    def largest(self, size: str) -> int | None:
        limits = (
            shape[self.inputs[name].shape.index(size)]
            for profile in self.backend._records[self._part].profiles
            for name, shape in profile.largest.items()
            if size in self.inputs[name].shape
        )
        return max(limits, default=None)

    def check(self, shapes: Shapes) -> None:
        super().check(shapes)
        self.backend.check(self._part, shapes)

    def _prepare(
        self, inputs: Mapping[str, CudaArray], outputs: Sequence[str], updated: Mapping[str, str]
    ) -> Callable[[], dict[str, CudaArray]]:
        shapes = {name: array.shape for name, array in inputs.items()}
        if is_step(shapes, set(updated.values())):
            kind = frozenset(shapes.items()), frozenset(updated)
            return functools.partial(self._run_step, kind, inputs, shapes, outputs, updated)
        return functools.partial(self._run, inputs, shapes, updated)

    def _run(
        self, inputs: Mapping[str, CudaArray], shapes: Shapes, updated: Mapping[str, str]
    ) -> dict[str, CudaArray]:
        self._resize(shapes)
        results = self._new_outputs(updated) | {x: inputs[name] for x, name in updated.items()}
        memory = self.backend._activation_memory(self._activation_bytes)
        self._executor().run(self._profile, shapes, {**inputs, **results}, memory)
        return results

    def _run_step(
        self,
        kind: Hashable,
        inputs: Mapping[str, CudaArray],
        shapes: Shapes,
        outputs: Sequence[str],
        updated: Mapping[str, str],
    ) -> dict[str, CudaArray]:
        """Through buffers of its own, so that its addresses repeat whatever ran in between."""
        backend, executor = self.backend, self._executor()
        if kind not in self._steps:
            self._resize(shapes)
            small = {x: self._like(inputs[x], x) for x in inputs if x not in updated.values()}
            buffers = self._new_outputs(updated)
            self._steps[kind] = _Step(self._profile, self._activation_bytes, small, buffers)
        step = self._steps[kind]
        for name, buffer in step.inputs.items():
            backend._copy(buffer, inputs[name])
        results = {name: self._like(step.outputs[name], name) for name in outputs}
        next_states = {x: inputs[name] for x, name in updated.items()}
        tensors = {**inputs, **step.inputs, **step.outputs, **next_states}
        memory = backend._activation_memory(step.activation_bytes)
        executor.run(step.profile, shapes, tensors, memory, step=True)
        for name, result in results.items():
            backend._copy(result, step.outputs[name])
        return results

    def _executor(self) -> Executor:
        if self._loaded is None:
            raise Error("this part was closed. Open it again.")
        return self._loaded[0]

    def _resize(self, shapes: Shapes) -> None:
        executor = self._executor()
        if shapes != self._last_shapes:
            profile = self.backend._profile(self._part, shapes)
            self._output_shapes = executor.output_shapes(profile, shapes, list(self.outputs))
            self._activation_bytes = executor.activation_bytes()
            self._profile, self._last_shapes = profile, shapes

    def _new_outputs(self, updated: Mapping[str, str]) -> dict[str, CudaArray]:
        """An engine writes every output, wanted or not."""
        return {
            name: self.backend._pool.empty(shape, self.outputs[name].dtype, name)
            for name, shape in self._output_shapes.items()
            if name not in updated
        }

    def _like(self, array: CudaArray, name: str) -> CudaArray:
        return self.backend._pool.empty(array.shape, array.dtype, name)
