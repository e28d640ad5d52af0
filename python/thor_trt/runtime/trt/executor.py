"""Enqueue an engine, and replay from CUDA graphs the calls that repeat."""

from __future__ import annotations

import functools
import logging
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from types import ModuleType
from typing import Any

from thor_trt.errors import Error
from thor_trt.runtime.backend import Shapes
from thor_trt.runtime.recent_calls import RecentCalls
from thor_trt.runtime.trt.arrays import CudaArray
from thor_trt.runtime.trt.device import Allocation, Device

CALLS_UNTIL_REPLAY = 3  # The second of a kind is captured, and the third replayed.
_REMEMBERED_CALLS = 8  # Besides steps.

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Capture:
    replay: Callable[[], None]
    context: Any  # Changing a context breaks its graph, so each graph has one of its own.


class Executor:
    """Tensors are bound where they lie, so a call repeats when its shapes and addresses do.

    `weights` has the addresses of the inputs that are weights. With `resizes`, a call needs
    activation memory for its own shapes, not for the largest of its profile.
    """

    def __init__(
        self,
        trt: ModuleType,
        device: Device,
        engine: Any,
        weights: Mapping[str, int],
        name: str,
        *,
        resizes: bool = False,
    ) -> None:
        self._trt, self._device, self._name = trt, device, name
        self._engine, self._weights, self._resizes = engine, weights, resizes
        self._weight_shapes: dict[str, tuple[int, ...]] = {}  # Of those that can grow.
        self._context = self._new_context()
        self._calls = RecentCalls[Hashable, _Capture](_REMEMBERED_CALLS)
        self._capturable = True
        device.outlast(self)

    def resize_weight(self, name: str, array: CudaArray) -> None:
        self._weights = {**self._weights, name: array.address}
        self._weight_shapes[name] = array.shape
        self._set_addresses(self._context, {name: array.address})
        self._calls = RecentCalls[Hashable, _Capture](_REMEMBERED_CALLS)

    def output_shapes(
        self, profile: int, shapes: Shapes, names: Sequence[str]
    ) -> dict[str, tuple[int, ...]]:
        context = self._context
        self._set_shapes(context, profile, shapes)
        found = {name: tuple(context.get_tensor_shape(name)) for name in names}
        for name, shape in found.items():
            self._require(min(shape, default=1) > 0, f"work out the shape of {name}")
        return found

    def activation_bytes(self) -> int:
        """For the shapes that `output_shapes` was last given."""
        return self._partition(self._context)

    def run(
        self,
        profile: int,
        shapes: Shapes,
        tensors: Mapping[str, CudaArray],
        memory: Allocation,
        *,
        step: bool = False,
    ) -> None:
        """Does the work exactly once. `tensors` has the inputs and outputs, in a fixed order."""
        key = (memory.address, *((array.address, array.shape) for array in tensors.values()))
        repeats = key in self._calls and self._capturable
        if capture := self._calls.pop(key):
            capture.replay()
        else:
            context = self._new_context() if repeats else self._context
            self._set_shapes(context, profile, shapes)
            self._partition(context)
            context.set_device_memory(memory.address, memory.size)
            self._set_addresses(context, {name: array.address for name, array in tensors.items()})
            # This run also does the set-up that follows a change, which a capture forbids.
            self._require(self._enqueue(context), "run")
            capture = self._capture(context) if repeats else None
        self._calls.add(key, capture, step=step)

    def _partition(self, context: Any) -> int:
        """Each context lays out its own activations, and must do so again after a new shape."""
        if not self._resizes:
            return int(self._engine.device_memory_size_v2)
        size = int(context.update_device_memory_size_for_shapes())
        self._require(size > 0, "size its activations")
        return size

    def _capture(self, context: Any) -> _Capture | None:
        if replay := self._device.capture(functools.partial(self._enqueue, context)):
            capture = _Capture(replay, context)
            self._device.outlast(capture)
            return capture
        logger.warning("%s cannot be captured in a CUDA graph, so it runs without.", self._name)
        self._capturable = False
        self._device.synchronize()
        return None

    def _new_context(self) -> Any:
        trt, engine = self._trt, self._engine
        context = engine.create_execution_context(
            trt.ExecutionContextAllocationStrategy.USER_MANAGED
        )
        self._require(context is not None, "make an execution context")
        self._set_addresses(context, self._weights)
        return context

    def _set_shapes(self, context: Any, profile: int, shapes: Shapes) -> None:
        if context.active_optimization_profile != profile:
            self._device.synchronize()
            with self._device.turn:
                chosen = context.set_optimization_profile_async(profile, self._device.stream)
            self._require(chosen, f"select profile {profile}")
            self._set_addresses(context, self._weights)
        for name, shape in {**shapes, **self._weight_shapes}.items():
            self._require(context.set_input_shape(name, tuple(shape)), f"take the shape of {name}")

    def _set_addresses(self, context: Any, addresses: Mapping[str, int]) -> None:
        for name, address in addresses.items():
            self._require(context.set_tensor_address(name, address), f"bind {name}")

    def _enqueue(self, context: Any) -> bool:
        with self._device.turn:
            return bool(context.execute_async_v3(self._device.stream))

    def _require(self, done: bool, action: str) -> None:
        if not done:
            raise Error(f"{self._name}: TensorRT could not {action}; its messages are above.")
