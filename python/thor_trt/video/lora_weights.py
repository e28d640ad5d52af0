"""From the changes that LoRAs make to the new values of a transformer's adjustable weights."""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

import numpy as np

from thor_trt.bundle.lora_ports import FACTORS, joined_layers
from thor_trt.bundle.ports import Port
from thor_trt.contracts import Shape
from thor_trt.contracts.linear import LORA_RANK
from thor_trt.errors import Error
from thor_trt.models.wan_names import GATE

# A calibrated maximum was measured without the LoRA. Both quantised formats are floating point, so
# a larger one costs only range: four of the fifteen powers of two that E4M3 spans.
HEADROOM = 16

_OUTPUT_BOUNDS = ("hidden_bound", "query_bound")
_MOST_THREADS = 16

Arrays = dict[str, np.ndarray]


@dataclass(frozen=True)
class Term:
    """`read` gives down [rank, K] and up [N, rank], whose product is added to a matrix."""

    rank: int
    read: Callable[[], tuple[np.ndarray, np.ndarray]]


@dataclass
class Changes:
    """By the checkpoint's key: terms for matrices, and sums to add to all else."""

    terms: dict[str, list[Term]] = field(default_factory=dict)
    deltas: Arrays = field(default_factory=dict)


@dataclass(frozen=True)
class _Part:
    """One of the checkpoint's matrices, which is part `index` of the graph's `layer`."""

    layer: str
    index: int
    outputs: int
    inputs: int


class Layout:
    """Where a graph with these `weights` takes the changes to each of the checkpoint's tensors."""

    def __init__(self, weights: Mapping[str, Port]) -> None:
        self._weights = weights
        self._matrices: dict[str, _Part] = {}
        self._others: dict[str, tuple[str, slice]] = {}  # The weight, and its rows.
        self.shapes: dict[str, Shape] = {}  # By the checkpoint's key. A matrix has two axes.
        for name in weights:
            layer, _, kind = name.rpartition(".")
            if kind in ("lora", "lora_down"):
                self._add_layer(layer)
            elif kind == "scale_shift_table" or (kind in ("weight", "bias") and ".norm" in layer):
                self._others[name], self.shapes[name] = (name, slice(None)), self._shape(name)

    def _shape(self, name: str) -> Shape:
        return tuple(map(int, self._weights[name].shape))

    def _add_layer(self, layer: str) -> None:
        names = [name.replace("attn1.to_g", GATE) for name in joined_layers(layer)]
        rows, inputs = self._shape(f"{layer}.weight")
        inputs *= 2 if f"{layer}.block_scales" in self._weights else 1
        outputs = rows // len(names)
        for index, name in enumerate(names):
            self._matrices[f"{name}.weight"] = _Part(layer, index, outputs, inputs)
            own = slice(index * outputs, (index + 1) * outputs)
            self._others[f"{name}.bias"] = f"{layer}.bias", own
            self.shapes |= {f"{name}.weight": (outputs, inputs), f"{name}.bias": (outputs,)}

    def is_matrix(self, key: str) -> bool:
        return key in self._matrices

    def values(self, changes: Changes, stored: Callable[[str], np.ndarray]) -> Arrays:
        """The weights that differ from the bundle's, which `stored` gives. Factors may grow."""
        if not changes.terms and not changes.deltas:
            return {}
        values: Arrays = {}

        def edited(name: str) -> np.ndarray:
            if name not in values:
                values[name] = stored(name).astype(
                    np.int32 if name.endswith("lora") else np.float32
                )
            return values[name]

        for name in self._weights:
            if name.endswith(".input_bound") or (
                name.endswith(".hidden_bound") and stored(name)[0] == 0
            ):
                edited(name)[:] *= HEADROOM
        for key, delta in changes.deltas.items():
            name, rows = self._others[key]
            edited(name)[rows] += delta.reshape(self.shapes[key])
            if key.endswith(".bias") and (bound := self._output_bound(name.rpartition(".")[0])):
                edited(bound)[1] += np.abs(delta).max()
        for key, terms in changes.terms.items():
            if f"{self._matrices[key].layer}.lora_down" in self._weights:
                values |= self._standard_factors(key, terms)
        self._pack(changes.terms, stored, edited, values)
        with np.errstate(over="ignore"):
            return {
                name: x.astype(self._weights[name].dtype, copy=False) for name, x in values.items()
            }

    def _output_bound(self, layer: str) -> str | None:
        return next(
            (x for kind in _OUTPUT_BOUNDS if (x := f"{layer}.{kind}") in self._weights), None
        )

    def _standard_factors(self, key: str, terms: Sequence[Term]) -> Arrays:
        total_rank(key, terms)
        layer, (downs, ups) = (
            self._matrices[key].layer,
            zip(*(x.read() for x in terms), strict=True),
        )
        return {f"{layer}.lora_down": np.vstack(downs), f"{layer}.lora_up": np.hstack(ups).T.copy()}

    def _pack(
        self,
        added: Mapping[str, list[Term]],
        stored: Callable[[str], np.ndarray],
        edited: Callable[[str], np.ndarray],
        values: Arrays,
    ) -> None:
        """The plugins' factors and entries, with the bundle's own terms before the new ones."""
        jobs, end = [], 0
        for key, part in self._matrices.items():
            if f"{part.layer}.lora" not in self._weights:
                continue
            own, new = _stored_terms(part, stored), added.get(key, [])
            if rank := total_rank(key, own + new):
                edited(f"{part.layer}.lora")[part.index] = rank, end
                place = slice(end, end := end + rank * (part.inputs + part.outputs))
                jobs.append((part, own, new, place))
        if not jobs:
            return
        values[FACTORS] = factors = np.zeros(end, self._weights[FACTORS].dtype)

        def fill(job: tuple[_Part, list[Term], list[Term], slice]) -> float:
            part, own, new, place = job
            downs, ups = _split(factors[place], part)
            first, growth = 0, 0.0
            for index, term in enumerate(own + new):
                ranks = slice(first, first := first + term.rank)
                downs[ranks], ups[:, ranks] = down, up = term.read()
                if index >= len(own) and self._output_bound(part.layer):
                    growth += _row_norm_bound(down, up)
            return growth

        with ThreadPoolExecutor(min(_MOST_THREADS, os.cpu_count() or 1)) as threads:
            for (part, *_), growth in zip(jobs, threads.map(fill, jobs), strict=True):
                if bound := self._output_bound(part.layer):
                    edited(bound)[0] += growth


def _split(factors: np.ndarray, part: _Part) -> tuple[np.ndarray, np.ndarray]:
    middle = len(factors) // (part.inputs + part.outputs) * part.inputs
    return factors[:middle].reshape(-1, part.inputs), factors[middle:].reshape(part.outputs, -1)


def _stored_terms(part: _Part, stored: Callable[[str], np.ndarray]) -> list[Term]:
    rank, start = stored(f"{part.layer}.lora")[part.index].tolist()
    if not rank:
        return []
    factors = stored(FACTORS)[start : start + rank * (part.inputs + part.outputs)]
    return [Term(rank, lambda: _split(factors, part))]


def total_rank(key: str, terms: Sequence[Term]) -> int:
    """Rounded up to what the kernels take."""
    if (rank := sum(term.rank for term in terms)) > LORA_RANK.most:
        raise Error(
            f"the LoRAs' ranks add up to {rank} in {key.removesuffix('.weight')}, and a layer "
            f"takes at most {LORA_RANK.most}. Use fewer, or merge some into the BF16 checkpoint "
            "with `python -m export wan22 --lora`."
        )
    return math.ceil(rank / LORA_RANK.step) * LORA_RANK.step


def _row_norm_bound(down: np.ndarray, up: np.ndarray) -> float:
    """No row of up @ down is longer, by the triangle inequality. It saves forming the product."""
    lengths = np.sqrt(np.einsum("rk,rk->r", down, down))
    return float(np.einsum("nr,r->n", np.abs(up), lengths).max())
