"""`--lora`, `--lora-high` and `--lora-low`: which file goes into which expert."""

from __future__ import annotations

import argparse
import hashlib
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from export.checkpoints.key_names import KeyFinder
from export.checkpoints.lora import Lora, merged
from export.checkpoints.lora_keys import LoraKeys
from export.checkpoints.repository import open_file
from export.checkpoints.tensor_files import TensorFiles, check_named_file
from export.checkpoints.text_files import read_json
from export.rounding.matrices import Rounding
from export.rounding.precision import Layer
from export.rounding.quantise import dequantise
from export.wan.preset_names import notes_on_missing_presets, preset_named_by
from export.wan.source.models import Source
from export.wan.source.names import EXPERTS, HIGH, LOW, expert_named_by, to_original
from export.wan.source.part import Part
from thor_trt.contracts import Shape
from thor_trt.errors import Error

_FLAGS = {None: "--lora", HIGH: "--lora-high", LOW: "--lora-low"}
_SAMPLED_LAYERS = 4
_LEAST_SURVIVAL = 0.5
# Stored and exported formats. NVFP4's codes 1.5, 3 and 6, times a block scale, are FP8 codes too.
_ON_THE_GRID = {("fp8", "fp8"), ("nvfp4", "nvfp4"), ("nvfp4", "fp8")}


@dataclass(frozen=True)
class Request:
    file: str
    strength: float
    expert: str | None  # None: all of them.


def requested(args: argparse.Namespace) -> list[Request]:
    given = {None: args.lora, HIGH: args.lora_high, LOW: args.lora_low}
    return [_parse(text, expert) for expert, texts in given.items() for text in texts]


def _parse(text: str, expert: str | None) -> Request:
    file, colon, number = text.rpartition(":")
    if not colon or "/" in number or number.lower().endswith(".safetensors"):
        file, number = text, "1"
    try:
        strength = float(number)
    except ValueError:
        strength = math.nan
    if not math.isfinite(strength):
        raise Error(f"{_FLAGS[expert]} {text}: {number!r} is no strength. Write it like FILE:0.8.")
    named = expert_named_by(file)
    if named and named != expert:
        raise Error(
            f"{file} is named for the {EXPERTS[named]} expert, and would spoil the other. "
            f"Give it to {_FLAGS[named]}, not {_FLAGS[expert]}. "
            "If the name misleads, rename the file."
        )
    return Request(file, strength, expert)


def merge(source: Source, requests: Sequence[Request]) -> Source:
    """Reads only the files' headers."""
    opened = [_open(request.file) for request in requests]
    configs = [_peft_config(request.file) for request in requests]
    for request in requests:
        if request.expert not in (None, *source.parts):
            raise Error(
                f"{_FLAGS[request.expert]} is for the {EXPERTS[str(request.expert)]} expert, "
                f"which --model does not have. Add that expert, or leave out {request.file}."
            )
    parts = dict(source.parts)
    for name, part in source.parts.items():
        shapes, loras = part.weights.shapes, []
        find = KeyFinder({spelling: key for key in shapes for spelling in (key, to_original(key))})
        for request, files, config in zip(requests, opened, configs, strict=True):
            if request.expert not in (None, name):
                continue
            stored = _meant_for(name, files)
            if not stored and not request.expert and LOW in source.parts and name != LOW:
                continue  # All its keys name the other expert.
            keys = LoraKeys(files.where, stored, shapes, find, files.metadata, config)
            loras.append(Lora(files, keys, request.strength))
        if loras:
            parts[name] = replace(part, weights=merged(part.weights, loras), loras=tuple(loras))
    names = [request.file for request in requests if request.strength]
    preset = source.preset or preset_named_by(names)
    notes = () if preset else tuple(notes_on_missing_presets(names))
    return replace(
        source, parts=parts, lora_files=opened, preset=preset, notes=source.notes + notes
    )


def records(requests: Iterable[Request]) -> list[dict[str, Any]]:
    """For the manifest."""
    return [
        {
            "name": Path(request.file).name,
            "sha256": _digest(request.file),
            "strength": request.strength,
            "part": request.expert,
        }
        for request in requests
    ]


def merge_recorded(
    source: Source, recorded: Sequence[Mapping[str, Any]], files: Sequence[str]
) -> Source:
    """Merges again what a manifest records. `files` are known by their content."""
    by_digest = {_digest(file): file for file in files}
    for digest in by_digest.keys() - {record["sha256"] for record in recorded}:
        raise Error(f"{by_digest[digest]} was not merged into this bundle. Leave it out.")
    if missing := [record["name"] for record in recorded if record["sha256"] not in by_digest]:
        raise Error(f"this bundle has {' and '.join(missing)} merged in. Give each with --lora.")
    return merge(
        source, [Request(by_digest[r["sha256"]], r["strength"], r["part"]) for r in recorded]
    )


def check_survival(
    name: str, part: Part, layers: Mapping[str, Layer], scale_search: bool
) -> float | None:
    """The share of the LoRAs' change that outlasts rounding quantised weights again.

    Weights that already lie on the format's grid return to it, unless the change is large.
    """
    if not (base := part.stored):
        return None
    at_risk = [
        (key, layer.weight_format)
        for key, layer in ((f"{x}.weight", layer) for x, layer in layers.items())
        if any(lora.alters(key) for lora in part.loras)
        and (base.storage(key).weight_format, layer.weight_format) in _ON_THE_GRID
    ]
    kept = total = 0.0
    for key, weight_format in at_risk[:: len(at_risk) // _SAMPLED_LAYERS + 1]:
        before = base.tensor(key)
        change = part.tensor(key).sub_(before)
        total += float(change.square().sum())
        after = dequantise(Rounding(scale_search).matrix(part.weights, key, weight_format, name))
        kept += float(after.sub_(before).mul_(change).sum())
    if total and kept < _LEAST_SURVIVAL * total:
        stored = base.storage(at_risk[0][0]).weight_format
        raise Error(
            f"only {max(kept, 0) / total:.1%} of the LoRA's change would survive in {name}, whose "
            f"weights are already {stored.upper()} and round back to where they were. "
            "Give --model the BF16 checkpoint, so that the LoRA is merged before quantisation."
        )
    return kept / total if total else None


def _open(file: str) -> TensorFiles:
    repository, name = open_file(file)
    check_named_file(name, repository.describe(name))
    return TensorFiles(repository, [name])


def _peft_config(file: str) -> dict[str, Any]:
    """PEFT keeps alpha beside the weights."""
    repository, name = open_file(file)
    config = name.removesuffix("adapter_model.safetensors") + "adapter_config.json"
    return read_json(repository, config) if repository.has(config) else {}


def _digest(file: str) -> str:
    repository, name = open_file(file)
    with repository.fetch(name).open("rb") as content:
        return hashlib.file_digest(content, "sha256").hexdigest()


def _meant_for(expert: str, files: TensorFiles) -> dict[str, Shape]:
    """A file that was saved from a whole pipeline may tell the experts apart by a prefix."""
    low = {key for key in files.entries if f"{LOW}." in key or "low_noise_model." in key}
    is_low = expert == LOW
    return {key: x.shape for key, x in files.entries.items() if not low or (key in low) == is_low}
