"""Compare steps of many sequences, or with drafts, with the same tokens taken one at a time."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from export.verify.finding import report
from thor_trt.models.qwen import MAX_DRAFTS
from thor_trt.runtime.backend import DeviceArray, Graph

ROWS = 3  # Few, since each takes an engine's whole context.
# Relative. Our kernels give the same bits, but the reference backend's products do not, and a
# rounding may then change a router's choice. A row that met another's state is off by about 1.
LIMIT = 0.05


class Pool:
    """A decoder's or a drafter's graph with states for `slots` sequences."""

    def __init__(self, graph: Graph, slots: int, capacity: int) -> None:
        sizes: dict[int | str, int] = {"slots": slots, "capacity": capacity}
        ports = {name: graph.inputs[name] for name in graph.states}
        self._graph = graph
        self.states = {
            name: graph.backend.zeros([int(sizes.get(x, x)) for x in port.shape], port.dtype)
            for name, port in ports.items()
        }

    def feed(
        self, tokens: Sequence[Sequence[int]], positions: Sequence[int], slots: Sequence[int]
    ) -> DeviceArray:
        """Takes rows of one length, and gives the logits after each."""
        batch, length = len(tokens), len(tokens[0])
        inputs = {
            "input_ids": tokens,
            "lengths": [length] * batch,
            "positions": list(positions),
            "slots": list(slots),
            "logit_rows": np.arange(1, batch + 1) * length - 1,
        }
        return self.run(inputs, ["logits"])["logits"]

    def run(self, inputs: Mapping[str, Any], outputs: Sequence[str]) -> dict[str, DeviceArray]:
        return self._graph.run({**inputs, **self.states}, outputs, in_place=self.states)


def compare_batch(graph: Graph, vocabulary: int) -> bool:
    """Prints a line, and returns whether the rows agree."""
    rows = min(ROWS, graph.largest("batch") or ROWS)
    pool = Pool(graph, rows, graph.largest("capacity") or 4)
    random = np.random.default_rng(0)
    prompts, tokens = (random.integers(vocabulary, size=(rows, n)).tolist() for n in (3, 1))
    lengths = [1 + row % 3 for row in range(rows)]
    slots = [(row + 1) % rows for row in range(rows)]

    alone = []
    for prompt, token, length in zip(prompts, tokens, lengths, strict=True):
        pool.feed([prompt[:length]], [0], [0])
        alone.append(pool.feed([token], [length], [0]).numpy()[0])
    for prompt, length, slot in zip(prompts, lengths, slots, strict=True):
        pool.feed([prompt[:length]], [0], [slot])
    together = pool.feed(tokens, lengths, slots).numpy()
    return _report(f"a step of {rows} sequences on {graph.backend.name}", together, alone)


def compare_drafts(graph: Graph, vocabulary: int) -> bool:
    """Likewise for steps whose drafts are right, partly right and wrong."""
    accepted, width = (MAX_DRAFTS, 2, 0, 0), 1 + MAX_DRAFTS
    count = len(accepted) + sum(accepted)
    pool = Pool(graph, 1, graph.largest("capacity") or count + width)
    tokens, wrong = np.random.default_rng(0).integers(vocabulary, size=(2, count)).tolist()
    alone = [pool.feed([[x]], [position], [0]).numpy()[0] for position, x in enumerate(tokens)]
    verified: list[np.ndarray] = []
    for right in accepted:
        start = len(verified)
        ids = [[*tokens[start : start + 1 + right], *wrong][:width]]
        inputs = {"input_ids": ids, "lengths": [width], "positions": [start], "slots": [0]}
        logits = pool.run(inputs | {"logit_rows": np.arange(width)}, ["logits"])["logits"]
        verified += list(logits.numpy()[: 1 + right])
    return _report(f"{count} tokens among drafts on {graph.backend.name}", verified, alone)


def _report(subject: str, rows: Any, alone: Any) -> bool:
    together, expected = np.array(rows, np.float32), np.array(alone, np.float32)
    errors = np.linalg.norm(together - expected, axis=1) / np.linalg.norm(expected, axis=1)
    line = (
        f"{subject}: {(errors == 0).sum()} have the bits that they have alone, and the mean error "
        f"is {errors.mean():.3g} (limit {LIMIT})"
    )
    return report(bool(errors.mean() <= LIMIT), line)
