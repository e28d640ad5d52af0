import itertools
import math
import sys

from thor_trt.bundle.onnx_files import numpy_type, states

from .common import fault, rule, typed

_ALIGNMENT = 256


@typed
class IExecutionContext:
    def __init__(self, engine):
        self._engine = engine
        self.active_optimization_profile = 0
        self._shapes, self._addresses, self._memory, self._profile_stream = {}, {}, None, None
        self._version = 0  # Counts changes. A captured graph is of one version.
        self._version_run = None
        self._partition = None  # The shapes that the activations were laid out for, and their size.
        self._destroyed = False

    def __del__(self):
        self._destroyed = True

    def set_optimization_profile_async(self, profile_index: int, stream_handle: int) -> bool:
        if not 0 <= profile_index < self._engine.num_optimization_profiles:
            return False
        self.active_optimization_profile, self._profile_stream = profile_index, stream_handle
        self._shapes, self._addresses = {}, {}  # That addresses survive is not promised.
        self._version += 1
        return True

    def set_input_shape(self, name: str, shape: tuple) -> bool:
        engine = self._engine
        low = high = engine.get_tensor_shape(name) if name in engine._inputs else ()
        if -1 in low:
            low, _, high = engine.get_tensor_profile_shape(name, self.active_optimization_profile)
        ranges = zip(low, shape, high, strict=False)
        if len(shape) != len(low) or not all(a <= b <= c for a, b, c in ranges):
            return False
        self._version += self._shapes.get(name) != shape
        self._shapes[name] = shape
        return True

    def get_tensor_shape(self, name: str) -> tuple:
        engine = self._engine
        shapes = {x: self._shapes.get(x) or engine.get_tensor_shape(x) for x in engine._inputs}
        if name in shapes or any(-1 in shape for shape in shapes.values()):
            return shapes.get(name, engine.get_tensor_shape(name))
        return engine._output_shapes(shapes)[name]

    def set_tensor_address(self, name: str, memory: int) -> bool:
        if name not in self._engine._tensors or memory % _ALIGNMENT:
            return False
        self._version += self._addresses.get(name) != memory
        self._addresses[name] = memory
        return True

    def update_device_memory_size_for_shapes(self) -> int:
        engine, shapes = self._engine, list(self._all_shapes())
        size = engine.device_memory_size_v2
        if engine._told.get("runtime_activation_resize_10_10"):
            ranges = engine._told["profiles"][self.active_optimization_profile]
            now = sum(math.prod(self.get_tensor_shape(name)) for name in ranges)
            size = size * now // sum(math.prod(high) for *_, high in ranges.values())
        self._partition = shapes, size
        return size

    def set_device_memory(self, memory: int, size: int) -> None:
        rule(memory % _ALIGNMENT == 0, "device memory must be aligned")
        needed = self._partition[1] if self._partition else self._engine.device_memory_size_v2
        rule(size >= needed, "device memory is too small")
        self._version += self._memory != (memory, size)
        self._memory = memory, size

    def execute_async_v3(self, stream_handle: int) -> bool:
        engine, cudart = self._engine, sys.modules["cuda.bindings.runtime"]
        rule(stream_handle != 0, "the default stream makes TensorRT synchronise the device")
        rule(self._profile_stream in (None, stream_handle), "select the profile on the same stream")
        rule(self._memory, "a USER_MANAGED context needs device memory")
        rule(self._addresses.keys() == engine._tensors.keys(), "every tensor needs an address")
        laid_out = not self._partition or self._partition[0] == list(self._all_shapes())
        rule(laid_out, "the activations were laid out for other shapes")
        tensors = {
            name: (self._addresses[name], shape, numpy_type(kind.elem_type))
            for (name, kind), shape in zip(engine._tensors.items(), self._all_shapes(), strict=True)
        }
        extents = {x: (at, math.prod(shape) * t.itemsize) for x, (at, shape, t) in tensors.items()}
        updated = self._check_overlaps(extents | {"the device memory": self._memory})

        capturing = int(cudart.cudaStreamIsCapturing(stream_handle)[1])
        rule(not capturing or self._version_run == self._version, "run once before a capture")
        self._version_run = self._version
        if fault() == "failing" or (capturing and fault() == "uncapturable"):
            return False
        if not hasattr(cudart, "enqueue"):
            return engine._computation.run_on_gpu(tensors, updated, self._memory, stream_handle)

        state, version, memory = vars(self), self._version, self._memory  # But not `self`.

        def work():
            rule(not state["_destroyed"], "a context must outlive its work")
            rule(not capturing or state["_version"] == version, "a graph's context was changed")
            for extent in extents.values():
                cudart.memory(*extent)
            cudart.memory(*memory).fill(0xFF)
            for name in engine._outputs if fault() == "outputs-as-scratch" else ():
                cudart.memory(*extents[name]).fill(0)
            if fault() == "zeros":  # It needs no torch.
                for name in engine._outputs:
                    cudart.memory(*extents[name]).fill(0)
            else:
                engine._computation.run_on_cpu(tensors, updated)

        if not (capturing and fault() == "idle-graph"):
            cudart.enqueue(stream_handle, work)
        return True

    def _all_shapes(self):
        engine, named = self._engine, {}
        for name, kind in engine._inputs.items():
            shape = self._shapes.get(name) or engine.get_tensor_shape(name)
            rule(-1 not in shape, f"the dynamic input {name} needs a shape")
            for dim, size in zip(kind.shape.dim, shape, strict=True):
                rule(not dim.dim_param or named.setdefault(dim.dim_param, size) == size, name)
            yield shape
        yield from map(self.get_tensor_shape, engine._outputs)

    def _check_overlaps(self, extents):
        """Only a plugin's state may share its buffer with an output. Gives those that do."""
        pairs = {f"next_{name}": name for name in states(self._engine._model.graph)}
        updated = {out: name for out, name in pairs.items() if extents[out] == extents[name]}
        written = [x for x in extents if x not in self._engine._inputs]
        for name, other in itertools.product(written, extents):
            (start, size), (other_start, other_size) = extents[name], extents[other]
            apart = start + size <= other_start or other_start + other_size <= start
            rule(apart or other in (name, updated.get(name)), f"{name} overlaps {other}")
        return updated
