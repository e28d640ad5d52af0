"""Compare a decode step of many sequences with the same steps taken one at a time."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from export.verify.finding import report
from thor_trt.runtime.backend import DeviceArray, Graph

ROWS = 3  # Few, since each takes an engine's whole context.
# Relative. Our kernels give the same bits, but the reference backend's products do not, and a
# rounding may then change a router's choice. A row that met another's state is off by about 1.
LIMIT = 0.05


class Pool:
    """A decoder's graph with states for `slots` sequences."""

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
        return self._graph.run(inputs | self.states, ["logits"], in_place=self.states)["logits"]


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
    together = pool.feed(tokens, lengths, slots).numpy().astype(np.float32)

    expected = np.array(alone, np.float32)
    errors = np.linalg.norm(together - expected, axis=1) / np.linalg.norm(expected, axis=1)
    line = (
        f"a step of {rows} sequences on {graph.backend.name}: {(errors == 0).sum()} have the bits "
        f"that they have alone, and the mean error is {errors.mean():.3g} (limit {LIMIT})"
    )
    return report(bool(errors.mean() <= LIMIT), line)
