"""LoRA files as changes to a model's tensors, and weights with those changes merged in."""

from __future__ import annotations

import json
import math
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from export.checkpoints.repository import abridge
from export.checkpoints.tensor_files import TensorFiles
from export.checkpoints.weights import LazyTensor, Storage, Weights
from export.rounding.quantise import QuantisedMatrix
from thor_trt.contracts import Shape
from thor_trt.errors import Error

_ROLES = {
    "down": r"(lora_down|lora_A|lora\.down)(\.default)?\.weight",
    "up": r"(lora_up|lora_B|lora\.up)(\.default)?\.weight",
    "up_bias": r"lora_B(\.default)?\.bias",
    "alpha": "alpha",
    "diff": "diff",
    "diff_b": "diff_b",
    "diff_m": "diff_m",
}
_KEY = re.compile(rf"(?P<layer>.+?)\.({'|'.join(f'(?P<{n}>{p})' for n, p in _ROLES.items())})")
_OTHER_METHODS = re.compile(r"dora_scale|lora_magnitude_vector|lokr_|hada_|lora_mid")
# PEFT's other initialisers, such as PiSSA, also change the base weights whenever it loads the file.
_PLAIN_STARTS = (True, False, None, "gaussian", "eva", "orthogonal", "mica", "nora")
_DIFF_TARGETS = {"diff": (".weight", ""), "diff_b": (".bias",), "diff_m": (".modulation",)}


@dataclass(frozen=True)
class _Change:
    """One key that is added as it is, or `up` and `down`, whose product is."""

    keys: tuple[str, ...]
    rank: int | None = None  # It scales by alpha over this.
    layer: str = ""
    alpha_key: str | None = None


class Lora:
    """`find` gives the model's key for a tensor name in the file's own style, if there is one.

    `peft_config` is the content of PEFT's `adapter_config.json`, where the file has one.
    """

    def __init__(
        self,
        files: TensorFiles,
        strength: float,
        shapes: Mapping[str, Shape],
        find: Callable[[str], str | None],
        peft_config: Mapping[str, Any],
    ) -> None:
        self.files, self.strength, self._shapes = files, strength, shapes
        self.changes: dict[str, list[_Change]] = {}
        if other := next(filter(_OTHER_METHODS.search, files.entries), None):
            raise _not_plain(files, f"has {other}")
        layers: dict[str, dict[str, str]] = {}
        for key in files.entries:
            if found := _KEY.fullmatch(key):
                role = next(role for role in _ROLES if found[role])
                layers.setdefault(found["layer"], {})[role] = key
        for layer, keys in layers.items():
            self._add_layer(layer, keys, find)
        changes = [change for listed in self.changes.values() for change in listed]
        used = {key for change in changes for key in (*change.keys, change.alpha_key)}
        self.unused = sorted(files.entries.keys() - used)
        if not changes:
            raise Error(
                f"{files.where} changes nothing in this model; it holds "
                f"{abridge(self.unused) or 'nothing'}. Use a LoRA that was made for this model."
            )
        if whole := [key for key in self.unused if find(key.replace(".base_layer.", "."))]:
            raise _not_plain(files, f"replaces {abridge(whole)}")
        self._adapter = _adapter_config(files, peft_config)

    def alters(self, key: str) -> bool:
        return bool(self.strength) and key in self.changes

    def delta(self, key: str, rows: slice = slice(None)) -> Tensor:
        """In FP32, for a key of `changes`."""
        shape, terms = self._shapes[key], []
        for change in self.changes[key]:
            first, *rest = (self._read(name) for name in change.keys)
            term = first.flatten(1)[rows] @ rest[0].flatten(1) if rest else first.view(shape)[rows]
            terms.append(term.view(-1, *shape[1:]).mul_(self.strength * self._factor(change)))
        return sum(terms[1:], terms[0])

    def _add_layer(
        self, layer: str, keys: Mapping[str, str], find: Callable[[str], str | None]
    ) -> None:
        for role, suffixes in _DIFF_TARGETS.items():
            targets = filter(None, (find(layer + suffix) for suffix in suffixes))
            if role in keys and (target := next(targets, None)):
                self._add(target, _Change((keys[role],)), self.files.entries[keys[role]].shape)
        if not keys.keys() & {"up", "down"} or not (target := find(f"{layer}.weight")):
            return
        up, down = (self.files.entries[keys[r]].shape if r in keys else () for r in ("up", "down"))
        if min(len(up), len(down)) < 2 or math.prod(up[1:]) != down[0] or not down[0]:
            raise Error(
                f"{self.files.where}: the two halves of {layer} are incomplete or do not fit each "
                "other. Download it again."
            )
        scaling = (down[0], layer, keys.get("alpha"))
        self._add(target, _Change((keys["up"], keys["down"]), *scaling), (up[0], *down[1:]))
        if "up_bias" in keys and (target := find(f"{layer}.bias")):
            shape = self.files.entries[keys["up_bias"]].shape
            self._add(target, _Change((keys["up_bias"],), *scaling), shape)

    def _add(self, target: str, change: _Change, shape: Shape) -> None:
        wanted = self._shapes[target]
        flat = (wanted[0], math.prod(wanted[1:]))
        if shape != flat and [n for n in shape if n != 1] != [n for n in wanted if n != 1]:
            raise Error(
                f"{self.files.where}: {change.keys[0]} is for a tensor of shape {list(shape)}, "
                f"but {target} has {list(wanted)}. Use a LoRA that was made for this model."
            )
        self.changes.setdefault(target, []).append(change)

    def _factor(self, change: _Change) -> float:
        if change.rank is None:
            return 1.0
        if change.alpha_key:
            if (alpha := self._read(change.alpha_key)).numel() != 1:
                raise Error(f"{self.files.where}: {change.alpha_key} is not one number. Fix it.")
            return alpha.item() / change.rank
        alphas, rank_stabilised = self._adapter
        words = change.layer.split(".")
        endings = [".".join(words[first:]) for first in range(len(words))]
        for pattern, value in alphas.items():
            if any(map(pattern.fullmatch, endings)):
                return value / (math.sqrt(change.rank) if rank_stabilised else change.rank)
        return 1.0

    def _read(self, key: str) -> Tensor:
        values = self.files.read(key).float()
        if not values.isfinite().all():
            raise Error(f"{self.files.where}: {key} holds NaN or infinity. Download it again.")
        return values


def _not_plain(files: TensorFiles, reason: str) -> Error:
    return Error(
        f"{files.where} {reason}, so it is not a plain LoRA. Merge it into the checkpoint with "
        "the tool that trained it."
    )


def _adapter_config(
    files: TensorFiles, peft_config: Mapping[str, Any]
) -> tuple[dict[re.Pattern[str], float], bool]:
    """diffusers keeps alpha in the header. Gives it by PEFT's patterns, and `use_rslora`."""
    try:
        stored = json.loads(files.metadata.get("lora_adapter_metadata", "{}")) or peft_config
        config = {key.rpartition(".")[2]: value for key, value in stored.items()}
        alphas = {re.compile(n): float(x) for n, x in (config.get("alpha_pattern") or {}).items()}
        if "lora_alpha" in config:
            alphas.setdefault(re.compile(".*"), float(config["lora_alpha"]))
        if not all(map(math.isfinite, alphas.values())):
            raise ValueError
    except (ValueError, TypeError, AttributeError, re.error):
        kind = "a damaged adapter_config.json" if peft_config else "damaged lora_adapter_metadata"
        raise Error(f"{files.where} has {kind}. Download it again.") from None
    if (start := config.get("init_lora_weights")) not in _PLAIN_STARTS:
        raise _not_plain(files, f"was made with init_lora_weights={start!r}")
    return alphas, bool(config.get("use_rslora"))


class _Merged(LazyTensor):
    """It has no `input_bound`, since a LoRA moves the activations of every later layer."""

    def __init__(self, key: str, base: LazyTensor, loras: Sequence[Lora]) -> None:
        self._key, self._base, self.shape = key, base, base.shape
        self._loras = [lora for lora in loras if lora.alters(key)]
        self.storage = Storage(base.storage.weight_format) if self._loras else base.storage

    def values(self, rows: slice = slice(None)) -> Tensor:
        values = self._base.values(rows)
        if self._loras:
            values = values.to(torch.float32, copy=True)
        for lora in self._loras:
            values += lora.delta(self._key, rows)
        return values

    def quantised(self, rows: slice = slice(None)) -> QuantisedMatrix:
        return self._base.quantised(rows)


def merged(base: Weights, loras: Sequence[Lora]) -> Weights:
    return Weights({key: _Merged(key, base.tensors[key], loras) for key in base.shapes})
