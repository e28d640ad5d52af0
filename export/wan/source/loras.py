"""`--lora`, `--lora-high` and `--lora-low`: which file goes into which expert."""

from __future__ import annotations

import hashlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from export.checkpoints.lora import Lora, merged
from export.checkpoints.repository import open_file
from export.checkpoints.tensor_files import TensorFiles, check_named_file
from export.checkpoints.text_files import read_json
from export.wan.source.models import Source
from thor_trt.adapters.key_names import KeyFinder
from thor_trt.adapters.lora_keys import LoraKeys
from thor_trt.errors import Error
from thor_trt.models.wan_names import EXPERTS, LOW, spellings
from thor_trt.models.wan_preset_names import notes_on_missing_presets, preset_named_by
from thor_trt.video.lora import FLAGS, PARTS, keys_for
from thor_trt.video.lora import Lora as Request


def merge(source: Source, requests: Sequence[Request]) -> Source:
    """Reads only the files' headers."""
    opened = [_open(str(request.file)) for request in requests]
    configs = [_peft_config(str(request.file)) for request in requests]
    for request in requests:
        if request.part not in (None, *source.parts):
            raise Error(
                f"{FLAGS[request.expert]} is for the {EXPERTS[str(request.part)]} expert, "
                f"which --model does not have. Add that expert, or leave out {request.file}."
            )
    parts = dict(source.parts)
    for name, part in source.parts.items():
        shapes, loras = part.weights.shapes, []
        find = KeyFinder(spellings(shapes))
        for request, files, config in zip(requests, opened, configs, strict=True):
            if request.part not in (None, name):
                continue
            stored = keys_for(name, {key: x.shape for key, x in files.entries.items()})
            if not stored and not request.part and LOW in source.parts and name != LOW:
                continue  # All its keys name the other expert.
            keys = LoraKeys(files.where, stored, shapes, find, files.metadata, config)
            loras.append(Lora(files, keys, request.strength))
        if loras:
            parts[name] = replace(part, weights=merged(part.weights, loras), loras=tuple(loras))
    names = [str(request.file) for request in requests if request.strength]
    preset = source.preset or preset_named_by(names)
    notes = () if preset else tuple(notes_on_missing_presets(names))
    return replace(
        source, parts=parts, lora_files=opened, preset=preset, notes=source.notes + notes
    )


def records(requests: Iterable[Request]) -> list[dict[str, Any]]:
    """For the manifest."""
    return [
        {
            "name": Path(str(request.file)).name,
            "sha256": _digest(str(request.file)),
            "strength": request.strength,
            "part": request.part,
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
    experts = {part: expert for expert, part in PARTS.items()}
    requests = [
        Request(by_digest[r["sha256"]], r["strength"], experts[r["part"]]) for r in recorded
    ]
    return merge(source, requests)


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
