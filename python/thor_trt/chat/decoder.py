"""A language model's graph with its pool of states, which the plugins update in place."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from thor_trt.errors import Error, OutOfMemory
from thor_trt.models.qwen import LOGIT_ROWS, PREFILL_TOKENS
from thor_trt.runtime.backend import DeviceArray, Graph

_INPUTS = ("input_ids", "lengths", "positions", "logit_rows", "slots")
_PREDICTION = ("candidates", "logits")
_STEP_STRIDE = 64  # Integers from one of a step's inputs to the next: TensorRT aligns to 256 bytes.
_Call = Callable[[], dict[str, DeviceArray]]


@dataclass(frozen=True)
class DevicePrediction:
    """The scores of the next tokens. Each method copies to the host, and so waits for them."""

    outputs: Mapping[str, DeviceArray]

    def candidates(self) -> tuple[np.ndarray, np.ndarray]:
        """The ids and the logits of each row's likeliest few, best first."""
        both = self.outputs["candidates"].numpy()
        count = both.shape[1] // 2
        return both[:, count:].astype(np.intp), both[:, :count]

    def logits(self, row: int = 0) -> np.ndarray:
        return self.outputs["logits"][row : row + 1].numpy()[0].astype(np.float32)


@dataclass(frozen=True)
class StateLayout:
    """The shapes of one slot's states."""

    caches: dict[str, tuple[int, ...]]  # Attention's keys and values: [heads, capacity, width].
    recurrent: dict[str, tuple[int, ...]]  # DeltaNet's, which cannot be cut back to a position.
    slot_bytes: int
    recurrent_bytes: int

    @staticmethod
    def of(graph: Graph, context: int) -> StateLayout:
        _check_ports(graph)
        capacity = graph.largest("capacity") or context  # An engine's caches have one size.
        if capacity < context:
            raise Error(
                f"the engine holds a context of {capacity} tokens, not {context}. Ask for less, or "
                f"run `python -m engines build` on the bundle with --max-context {context}."
            )
        ports = {name: graph.inputs[name] for name in graph.states}
        shapes = {
            name: tuple(capacity if isinstance(x, str) else x for x in port.shape[1:])
            for name, port in ports.items()
        }
        sizes = {name: math.prod(x) * ports[name].dtype.itemsize for name, x in shapes.items()}
        caches = {name: x for name, x in shapes.items() if "capacity" in ports[name].shape}
        recurrent = {name: x for name, x in shapes.items() if name not in caches}
        return StateLayout(
            caches, recurrent, sum(sizes.values()), sum(map(sizes.__getitem__, recurrent))
        )


def _check_ports(graph: Graph) -> None:
    logits = graph.outputs["logits"].shape if "logits" in graph.outputs else ()
    sizes = {x for name in graph.states for x in graph.inputs[name].shape if isinstance(x, str)}
    if len(logits) != 2 or isinstance(logits[1], str) or sizes - {"slots", "capacity"}:
        raise Error("the graph's logits or states are not a language model's. Export it again.")


class Decoder:
    """Holds `slots` sequences of at least `context` tokens. Callers check ids and lengths.

    It also has room for `snapshots` copies of a slot's recurrent state.
    """

    def __init__(self, graph: Graph, context: int, slots: int = 1, snapshots: int = 0) -> None:
        self._graph, self._backend = graph, graph.backend
        self._layout = layout = StateLayout.of(graph, context)
        self.context, self.slots, self.snapshots = context, slots, snapshots
        self.vocabulary = int(graph.outputs["logits"].shape[1])
        self.state = self._allocate(layout.caches | layout.recurrent, slots)
        self._saved = self._allocate(layout.recurrent, snapshots) if snapshots else {}
        # The device waits while the host starts a step. So each batch size's call is checked
        # once, and its tokens, positions and slots are views of one array that one copy fills.
        self._staged = np.zeros((3, _STEP_STRIDE), np.int32)
        self._integers = self._backend.zeros(self._staged.shape, np.int32)
        self._steps: dict[int, _Call] = {}

    def __call__(
        self, *inputs: Any, outputs: Sequence[str], slots: Sequence[int] | None = None
    ) -> dict[str, DeviceArray]:
        """Takes `input_ids`, `lengths`, `positions`, `logit_rows`: docs/reference/bundle.md."""
        return self._bind((*inputs, slots or np.arange(len(inputs[0]))), outputs)()

    def step(
        self, tokens: Sequence[int], positions: Sequence[int], slots: Sequence[int]
    ) -> DevicePrediction:
        """Feeds one token to each of `slots`, without waiting for the device."""
        batch = len(tokens)
        self._staged[:, :batch] = tokens, positions, slots
        self._integers.write(self._staged)
        return DevicePrediction((self._steps.get(batch) or self._bind_step(batch))())

    def predict(self, tokens: Sequence[int], position: int = 0, slot: int = 0) -> DevicePrediction:
        """Feeds one sequence that has `position` tokens so far, likewise without waiting."""
        if len(tokens) == 1:
            return self.step(tokens, [position], [slot])
        for start, piece in _pieces(tokens, PREFILL_TOKENS):
            inputs = [piece], [len(piece)], [position + start], [len(piece) - 1]
            outputs = self(*inputs, outputs=_PREDICTION, slots=[slot])
        return DevicePrediction(outputs)

    def predict_each(self, tokens: Sequence[int], position: int, slot: int) -> DevicePrediction:
        """With a row for each of up to LOGIT_ROWS tokens."""
        inputs = [tokens], [len(tokens)], [position], np.arange(len(tokens))
        return DevicePrediction(self(*inputs, outputs=_PREDICTION, slots=[slot]))

    def all_logits(self, tokens: Sequence[int], position: int = 0) -> np.ndarray:
        """FP32 [tokens, vocabulary], in the first slot."""
        logits = np.empty((len(tokens), self.vocabulary), np.float32)
        for start, piece in _pieces(tokens, LOGIT_ROWS):
            outputs = self.predict_each(piece, position + start, 0).outputs
            logits[start : start + len(piece)] = outputs["logits"].numpy()
        return logits

    def save(self, slot: int, snapshot: int) -> None:
        for name, saved in self._saved.items():
            self._backend.copy(saved[snapshot : snapshot + 1], self.state[name][slot : slot + 1])

    def restore(self, slot: int, snapshot: int) -> None:
        for name, saved in self._saved.items():
            self._backend.copy(self.state[name][slot : slot + 1], saved[snapshot : snapshot + 1])

    def copy_caches(self, slot: int, source: int, tokens: int) -> None:
        """Gives `slot` the keys and values of the first `tokens` of the slot `source`."""
        for name, (heads, capacity, width) in self._layout.caches.items():
            rows = self.state[name].reshape((self.slots * heads * capacity, width))
            for head in range(heads):
                to, start = ((x * heads + head) * capacity for x in (slot, source))
                self._backend.copy(rows[to : to + tokens], rows[start : start + tokens])

    def _bind_step(self, batch: int) -> _Call:
        flat = self._integers.reshape((self._staged.size,))
        tokens, positions, slots = (
            flat[x : x + batch] for x in range(0, flat.shape[0], _STEP_STRIDE)
        )
        inputs = tokens.reshape((batch, 1)), [1] * batch, positions, np.arange(batch), slots
        self._steps[batch] = self._bind(inputs, _PREDICTION)
        return self._steps[batch]

    def _bind(self, inputs: Sequence[Any], outputs: Sequence[str]) -> _Call:
        named = dict(zip(_INPUTS, inputs, strict=True))
        return self._graph.bind(named | self.state, outputs, in_place=self._graph.states)

    def _allocate(self, shapes: Mapping[str, Sequence[int]], count: int) -> dict[str, DeviceArray]:
        ports = self._graph.inputs
        try:
            return {x: self._backend.zeros((count, *shapes[x]), ports[x].dtype) for x in shapes}
        except OutOfMemory:
            raise OutOfMemory(
                f"a context of {self.context} tokens does not fit in the free memory. Give a "
                "smaller maximum context, fewer sequences or a smaller prefix cache."
            ) from None


def _pieces(tokens: Sequence[int], size: int) -> Iterator[tuple[int, Sequence[int]]]:
    return ((start, tokens[start : start + size]) for start in range(0, len(tokens), size))
