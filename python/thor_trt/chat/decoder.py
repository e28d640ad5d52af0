"""A language model's graph with its state, which the plugins update in place."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from thor_trt.errors import Error, OutOfMemory
from thor_trt.models.qwen import LOGIT_ROWS, PREFILL_TOKENS
from thor_trt.runtime.backend import DeviceArray, Graph

_INPUTS = ("input_ids", "lengths", "positions", "logit_rows")
_PREDICTION = ("candidates", "logits")
_Call = Callable[[], dict[str, DeviceArray]]


@dataclass(frozen=True)
class DevicePrediction:
    """A `sampling.Prediction`. Each method copies to the host, and so waits for the step."""

    outputs: Mapping[str, DeviceArray]

    def candidates(self) -> tuple[np.ndarray, np.ndarray]:
        logits, ids = self.outputs["candidates"].numpy().reshape(2, -1)
        return ids.astype(np.intp), logits

    def logits(self) -> np.ndarray:
        return self.outputs["logits"].numpy()[0].astype(np.float32)


def _check_ports(graph: Graph) -> None:
    logits = graph.outputs["logits"].shape if "logits" in graph.outputs else ()
    sizes = {x for name in graph.states for x in graph.inputs[name].shape if isinstance(x, str)}
    if len(logits) != 2 or isinstance(logits[1], str) or sizes - {"slots", "capacity"}:
        raise Error("the graph's logits or states are not a language model's. Export it again.")


class Decoder:
    """Holds `batch` sequences of at least `context` tokens. Callers check ids and lengths."""

    def __init__(self, graph: Graph, context: int, batch: int = 1) -> None:
        _check_ports(graph)
        self._graph, self._backend = graph, graph.backend
        self.vocabulary = int(graph.outputs["logits"].shape[1])
        capacity = graph.largest("capacity") or context  # An engine's caches have one size.
        if capacity < context:
            raise Error(
                f"the engine holds a context of {capacity} tokens, not {context}. Ask for less, or "
                f"run `python -m engines build` on the bundle with --max-context {context}."
            )
        self._sizes = {"slots": batch, "capacity": capacity}
        self.state = {name: self._allocate(name) for name in graph.states}
        # What the caches hold of a position is never overwritten by a later one.
        recurrent = [name for name in graph.states if "capacity" not in graph.inputs[name].shape]
        self._saved = {name: self._allocate(name) for name in recurrent}
        # The device waits while the host starts a step. So its call is checked once, and its
        # token and position are copied from tables that are on the device.
        self._positions = self._backend.upload(np.arange(capacity), np.int32)
        self._ids = self._backend.upload(np.arange(self.vocabulary)[:, None], np.int32)
        self._token, self._position = (self._backend.zeros(x, np.int32) for x in ([1, 1], [1]))

    def __call__(self, *inputs: Any, outputs: Sequence[str]) -> dict[str, DeviceArray]:
        """Takes `input_ids`, `lengths`, `positions`, `logit_rows`: docs/reference/bundle.md."""
        return self._bind(inputs, outputs)()

    def all_logits(self, tokens: Sequence[int], position: int = 0) -> np.ndarray:
        """Feeds one sequence that has `position` tokens so far. FP32 [tokens, vocabulary]."""
        logits = np.empty((len(tokens), self.vocabulary), np.float32)
        for start in range(0, len(tokens), LOGIT_ROWS):
            piece = tokens[start : start + LOGIT_ROWS]
            rows = np.arange(len(piece))
            outputs = self([piece], [len(piece)], [position + start], rows, outputs=["logits"])
            logits[start : start + len(piece)] = outputs["logits"].numpy()
        return logits

    def predict(self, tokens: Sequence[int], position: int = 0) -> DevicePrediction:
        """Likewise, but for the token after the last, and without waiting for the device."""
        if len(tokens) == 1:
            self._backend.copy(self._token, self._ids[tokens[0] : tokens[0] + 1])
            self._backend.copy(self._position, self._positions[position : position + 1])
            return DevicePrediction(self._step())
        for start in range(0, len(tokens), PREFILL_TOKENS):
            piece = tokens[start : start + PREFILL_TOKENS]
            count = len(piece)
            outputs = self([piece], [count], [position + start], [count - 1], outputs=_PREDICTION)
        return DevicePrediction(outputs)

    def save(self) -> None:
        """A snapshot, which holds until a token is fed at an earlier position."""
        for name, saved in self._saved.items():
            self._backend.copy(saved, self.state[name])

    def restore(self) -> None:
        for name, saved in self._saved.items():
            self._backend.copy(self.state[name], saved)

    @functools.cached_property
    def _step(self) -> _Call:
        return self._bind((self._token, [1], self._position, [0]), _PREDICTION)

    def _bind(self, inputs: Sequence[Any], outputs: Sequence[str]) -> _Call:
        named = dict(zip(_INPUTS, inputs, strict=True))
        named["slots"] = np.arange(self._sizes["slots"])
        return self._graph.bind(named | self.state, outputs, in_place=self._graph.states)

    def _allocate(self, name: str) -> DeviceArray:
        port = self._graph.inputs[name]
        shape = [self._sizes[size] if isinstance(size, str) else size for size in port.shape]
        try:
            return self._backend.zeros(shape, port.dtype)
        except OutOfMemory:
            raise Error(
                f"a context of {self._sizes['capacity']} tokens does not fit in the free memory. "
                "Give a smaller maximum context."
            ) from None
