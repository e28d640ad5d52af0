"""Put LoRA files into a loaded transformer, and take them out again."""

from __future__ import annotations

import functools
import logging
import math
from collections.abc import Hashable, Sequence

import numpy as np

from thor_trt.adapters.key_names import KeyFinder
from thor_trt.adapters.lora_file import LoraFile, unreadable
from thor_trt.adapters.lora_keys import Change, LoraKeys
from thor_trt.bundle.lora_ports import FACTORS
from thor_trt.bundle.manifest import Manifest
from thor_trt.contracts.linear import LORA_RANK
from thor_trt.errors import Error, OutOfMemory
from thor_trt.models.wan_names import LOW, kinds_of_keys, spellings
from thor_trt.runtime.backend import Graph
from thor_trt.video.lora import Lora, keys_for
from thor_trt.video.lora_weights import Changes, Layout, Term

logger = logging.getLogger(__name__)

_PATCHES = "patch_embedding.weight"
_PIECE_BYTES = 1 << 24  # A write passes through pinned memory, which the backends keep.
_METHODS = {"loha": "a LoHa", "lokr": "a LoKr", "diff": "a change of full rank"}


class LoraSwitch:
    """One for each loaded graph, since it remembers what the weights were."""

    def __init__(self, graph: Graph, manifest: Manifest, part: str) -> None:
        self._graph, self._manifest, self._part = graph, manifest, part
        self._applied: list[Hashable] | None = []  # None while the weights are half written.
        self._stored: dict[str, np.ndarray] = {}
        self._changed: set[str] = set()

    def set(self, loras: Sequence[Lora]) -> None:
        """A bad file leaves the weights as they were. The same files again cost nothing."""
        if (wanted := list(map(_identity, loras))) == self._applied:
            return
        if FACTORS not in self._graph.weights:
            raise Error(
                "this bundle was exported with --no-plugins, so it takes no LoRA at run time. "
                "Export it again without that option, or with --lora."
            )
        changes = Changes()
        for lora in loras:
            self._add_file(lora, changes)
        values = self._layout.values(changes, self._stored_value)
        for lora, identity in zip(loras, wanted, strict=True):
            if _identity(lora) != identity:
                raise Error(f"{lora.file} changed while it was read. Try again.")
        values = {name: self._stored_value(name) for name in self._changed} | values
        for name in values:
            self._stored_value(name)
        applied, self._applied = self._applied, None
        self._changed |= values.keys()
        if FACTORS in values:
            try:  # First, since only the factors are large enough not to fit.
                self._graph.adjustable(FACTORS, len(values[FACTORS]))
            except OutOfMemory:
                self._applied = applied
                raise
        for name in sorted(values):  # So each `lora_down` precedes its `lora_up`.
            self._write(name, values[name])
        self._changed = {name for name, x in values.items() if x is not self._stored[name]}
        self._applied = wanted

    def require_whole(self) -> None:
        if self._applied is None:
            raise Error("a change of LoRAs was interrupted. Call set_loras again.")

    def _write(self, name: str, value: np.ndarray) -> None:
        rows = len(value)
        if name.endswith(".lora_up"):  # An interrupted change may have grown only `lora_down`.
            rows = self._graph.adjustable(name.removesuffix("up") + "down").shape[0]
        weight = self._graph.adjustable(name, rows)
        if name != FACTORS:  # What lies past the last of those is never read.
            spare = np.zeros((weight.shape[0] - len(value), *value.shape[1:]), value.dtype)
            value = np.concatenate([value, spare])
        rows = max(1, _PIECE_BYTES // value[:1].nbytes)
        for first in range(0, len(value), rows):
            if first:
                self._graph.backend.synchronize()
            piece = value[first : first + rows]
            weight[first : first + len(piece)].write(piece)

    @functools.cached_property
    def _layout(self) -> Layout:
        return Layout(self._graph.weights)

    def _stored_value(self, name: str) -> np.ndarray:
        if name not in self._stored:
            self._stored[name] = self._graph.adjustable(name).numpy()
        return self._stored[name]

    def _add_file(self, lora: Lora, changes: Changes) -> None:
        file = LoraFile(lora.path)
        stored = keys_for(self._part, file.shapes)
        if file.shapes and not stored and not lora.expert and LOW in self._manifest["parts"]:
            return  # All its keys name the other expert.
        shapes, patch = dict(self._layout.shapes), self._manifest["config"]["patch"]
        shapes[_PATCHES] = (shapes[_PATCHES][0], shapes[_PATCHES][1] // math.prod(patch), *patch)
        where, find = str(file.path), KeyFinder(spellings(shapes))
        keys = LoraKeys(where, stored, shapes, find, file.metadata, file.peft_config())
        if keys.unused:
            message = "%d keys of %s match nothing in this model: %s."
            logger.warning(message, len(keys.unused), where, kinds_of_keys(keys.unused))
        for key, listed in keys.changes.items():
            for change in listed:
                self._add_change(file, key, change, lora.strength, changes)

    def _add_change(
        self, file: LoraFile, key: str, change: Change, strength: float, changes: Changes
    ) -> None:
        shape, is_matrix = self._layout.shapes[key], self._layout.is_matrix(key)
        is_pair = change.method == "lora" and is_matrix
        is_delta = change.method == "diff" and not (is_matrix and min(shape) > LORA_RANK.most)
        if change.magnitude or not (is_pair or is_delta):
            kind = "a DoRA" if change.magnitude else _METHODS.get(change.method, "an OFT or GLoRA")
            raise Error(
                f"{file.path} has {kind} for {key}, which cannot be applied at run time. Merge it "
                "into the BF16 checkpoint with `python -m export wan22 --lora`."
            )
        alpha = file.read(change.alpha_key) if change.alpha_key else np.ones(1)
        if alpha.size != 1:
            raise Error(f"{file.path}: {change.alpha_key} is not one number. Fix it.")
        scale, names = np.float32(strength * change.scale * alpha.item()), change.matrices[0]

        def pair() -> tuple[np.ndarray, np.ndarray]:
            up, down = map(file.read, names)
            down *= scale
            return down.reshape(-1, shape[1]), up.reshape(shape[0], -1)

        if is_pair:
            changes.terms.setdefault(key, []).append(Term(file.shapes[names[1]][0], pair))
        elif is_matrix:
            changes.terms.setdefault(key, []).append(
                _whole(scale * file.read(names[0]).reshape(shape))
            )
        else:
            delta = scale * file.read(names[0]).reshape(shape)
            changes.deltas[key] = changes.deltas.get(key, 0) + delta


def _whole(delta: np.ndarray) -> Term:
    """A narrow matrix, as the patches' and the head's are, is its own factor."""
    identity = np.eye(min(delta.shape), dtype=np.float32)
    factors = (delta, identity) if len(delta) == len(identity) else (identity, delta)
    return Term(len(identity), lambda: factors)


def _identity(lora: Lora) -> Hashable:
    """It changes when a trainer writes over the file."""
    path = lora.path
    try:
        stat = path.stat()
    except OSError as error:
        raise unreadable(path, error) from None
    return path.resolve(), stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns, lora.strength
