"""A language model's graph with its state, which the plugins update in place."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from thor_trt.errors import Error
from thor_trt.runtime.backend import DeviceArray, Graph, OutOfMemory
from thor_trt.runtime.context import LOGIT_ROWS, PREFILL_TOKENS

_INPUTS = ("input_ids", "lengths", "positions", "logit_rows")
_PREDICTION = ("candidates", "logits")


@dataclass(frozen=True)
class DevicePrediction:
    """A `sampling.Prediction`. Each method copies to the host, and so waits for the step."""

    outputs: Mapping[str, DeviceArray]

    def candidates(self) -> tuple[np.ndarray, np.ndarray]:
        logits, ids = self.outputs["candidates"].numpy().reshape(2, -1)
        return ids.astype(np.intp), logits

    def logits(self) -> np.ndarray:
        return self.outputs["logits"].numpy()[0].astype(np.float32)


class Decoder:
    """Holds `batch` sequences of at least `context` tokens. Callers check ids and lengths."""

    def __init__(self, graph: Graph, context: int, batch: int = 1) -> None:
        self._graph, self._backend = graph, graph.backend
        self.vocabulary = int(graph.outputs["logits"].shape[1])
        capacity = graph.largest("capacity") or context  # An engine's caches have one size.
        if capacity < context:
            raise Error(
                f"the engine holds a context of {capacity} tokens, not {context}. Ask for less, or "
                f"run `python -m engines build` on the bundle with --max-context {context}."
            )
        self._sizes = {"batch": batch, "capacity": capacity}
        self.state = {name: self._allocate(name) for name in graph.states}
        # What the caches hold of a position is never overwritten by a later one.
        recurrent = [name for name in graph.states if "capacity" not in graph.inputs[name].shape]
        self._saved = {name: self._allocate(name) for name in recurrent}
        self._one, self._zero = (self._backend.upload([x], np.int32) for x in (1, 0))

    def __call__(self, *inputs: Any, outputs: Sequence[str]) -> dict[str, DeviceArray]:
        """Takes `input_ids`, `lengths`, `positions` and `logit_rows`: see docs/qwen.md."""
        named = dict(zip(_INPUTS, inputs, strict=True))
        return self._graph.run(named | self.state, outputs, in_place=self._graph.states)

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
        for start in range(0, len(tokens), PREFILL_TOKENS):
            piece = tokens[start : start + PREFILL_TOKENS]
            is_step = len(piece) == 1
            length, row = (self._one, self._zero) if is_step else ([len(piece)], [len(piece) - 1])
            ids, positions = np.array([piece], np.int32), np.array([position + start], np.int32)
            outputs = self(ids, length, positions, row, outputs=_PREDICTION)
        return DevicePrediction(outputs)

    def save(self) -> None:
        """A snapshot, which holds until a token is fed at an earlier position."""
        for name, saved in self._saved.items():
            self._backend.copy(saved, self.state[name])

    def restore(self) -> None:
        for name, saved in self._saved.items():
            self._backend.copy(self.state[name], saved)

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
