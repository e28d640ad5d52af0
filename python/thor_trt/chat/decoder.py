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
_DRAFTER_INPUTS = ("input_ids", "hidden", "lengths", "positions", "slots")
_PREDICTION = ("candidates", "logits")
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

    It also has room for `snapshots` copies of a slot's recurrent state. A `drafter` is the model's
    MTP head, whose caches belong to the same slots.
    """

    def __init__(
        self,
        graph: Graph,
        context: int,
        slots: int = 1,
        snapshots: int = 0,
        drafter: Graph | None = None,
    ) -> None:
        self._graph, self.backend, self.drafter = graph, graph.backend, drafter
        self._layout = layout = StateLayout.of(graph, context)
        self.context, self.slots, self.snapshots = context, slots, snapshots
        self.vocabulary = int(graph.outputs["logits"].shape[1])
        self.state = self._allocate(graph, layout.caches | layout.recurrent, slots)
        self._saved = self._allocate(graph, layout.recurrent, snapshots) if snapshots else {}
        self.drafter_state = {}
        if drafter:
            self.drafter_state = self._allocate(
                drafter, StateLayout.of(drafter, context).caches, slots
            )

    def __call__(
        self, *inputs: Any, outputs: Sequence[str], slots: Sequence[int] | None = None
    ) -> dict[str, DeviceArray]:
        """Takes `input_ids`, `lengths`, `positions`, `logit_rows`: docs/reference/bundle.md."""
        return self.bind((*inputs, slots or np.arange(len(inputs[0]))), outputs)()

    def bind(self, inputs: Sequence[Any], outputs: Sequence[str]) -> _Call:
        """A call that is checked once. `inputs` end with the slots."""
        named = dict(zip(_INPUTS, inputs, strict=True))
        return self._graph.bind(named | self.state, outputs, in_place=self._graph.states)

    def draft(self, *inputs: Any, outputs: Sequence[str]) -> dict[str, DeviceArray]:
        """Runs the drafter on `input_ids`, `hidden`, `lengths`, `positions` and `slots`."""
        assert self.drafter
        named = dict(zip(_DRAFTER_INPUTS, inputs, strict=True))
        return self.drafter.run(named | self.drafter_state, outputs, in_place=self.drafter.states)

    def predict(self, tokens: Sequence[int], position: int = 0, slot: int = 0) -> DevicePrediction:
        """Feeds one sequence that has `position` tokens so far."""
        for start, piece in _pieces(tokens, PREFILL_TOKENS):
            inputs = [piece], [len(piece)], [position + start], [len(piece) - 1]
            outputs = self(*inputs, outputs=_PREDICTION, slots=[slot])
        return DevicePrediction(outputs)

    def all_logits(self, tokens: Sequence[int], position: int = 0) -> np.ndarray:
        """FP32 [tokens, vocabulary], in the first slot."""
        logits = np.empty((len(tokens), self.vocabulary), np.float32)
        for start, piece in _pieces(tokens, LOGIT_ROWS):
            inputs = [piece], [len(piece)], [position + start], np.arange(len(piece))
            outputs = self(*inputs, outputs=["logits"])
            logits[start : start + len(piece)] = outputs["logits"].numpy()
        return logits

    def save(self, slot: int, snapshot: int) -> None:
        for name, saved in self._saved.items():
            self.backend.copy(saved[snapshot : snapshot + 1], self.state[name][slot : slot + 1])

    def restore(self, slot: int, snapshot: int) -> None:
        for name, saved in self._saved.items():
            self.backend.copy(self.state[name][slot : slot + 1], saved[snapshot : snapshot + 1])

    def copy_caches(self, slot: int, source: int, tokens: int) -> None:
        """Gives `slot` the keys and values of the first `tokens` of the slot `source`."""
        for cache in (
            *map(self.state.__getitem__, self._layout.caches),
            *self.drafter_state.values(),
        ):
            _, heads, capacity, width = cache.shape
            rows = cache.reshape((self.slots * heads * capacity, width))
            for head in range(heads):
                to, start = ((x * heads + head) * capacity for x in (slot, source))
                self.backend.copy(rows[to : to + tokens], rows[start : start + tokens])

    def _allocate(
        self, graph: Graph, shapes: Mapping[str, Sequence[int]], count: int
    ) -> dict[str, DeviceArray]:
        ports = graph.inputs
        try:
            return {x: self.backend.zeros((count, *shapes[x]), ports[x].dtype) for x in shapes}
        except OutOfMemory:
            raise OutOfMemory(
                f"a context of {self.context} tokens does not fit in the free memory. Give a "
                "smaller maximum context, fewer sequences or a smaller prefix cache."
            ) from None


def _pieces(tokens: Sequence[int], size: int) -> Iterator[tuple[int, Sequence[int]]]:
    return ((start, tokens[start : start + size]) for start in range(0, len(tokens), size))
