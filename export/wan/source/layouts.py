"""Finds a checkpoint's transformers: in a pipeline, in the experts' folders, or in single files."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from export.checkpoints.repository import Repository, require_file
from export.wan.source.base_choice import DISTILLED_PIPELINE, INDEX, TOP_FOLDER, lists, read_index
from export.wan.source.config import variant_of
from export.wan.source.models import Source, shared_config
from export.wan.source.part import Part, part_in_file, part_in_folder
from thor_trt.errors import Error
from thor_trt.models.wan_names import EXPERT_FOLDERS, EXPERTS, HIGH, LOW, expert_named_by, full_name


def open_files(repository: Repository, names: Sequence[str]) -> Source:
    for name in names:
        require_file(repository, name)
    named = expert_named_by(names[0])
    experts = [named or HIGH] if len(names) == 1 else [HIGH, LOW]
    parts = {e: part_in_file(repository, name) for e, name in zip(experts, names, strict=True)}
    return _bare(parts, repository.origin | {"files": list(names)}, named is not None)


def open_folder(repository: Repository, path: str) -> Source:
    if repository.has(INDEX):
        return _open_pipeline(repository)
    for folders in (EXPERT_FOLDERS, {HIGH: HIGH, LOW: LOW}):
        if present := {part: name for part, name in folders.items() if repository.names(name)}:
            parts = {part: part_in_folder(repository, name) for part, name in present.items()}
            is_named = any(map(expert_named_by, present.values()))
            break
    else:
        named = expert_named_by(path)
        parts, is_named = {named or HIGH: part_in_folder(repository, "")}, named is not None
    return replace(_bare(parts, repository.origin, is_named), home=repository)


def _bare(parts: dict[str, Part], origin: dict[str, Any], named_as_expert: bool = False) -> Source:
    """Transformers with no pipeline around them."""
    is_ti2v, alone = variant_of(shared_config(parts)) == "ti2v", len(parts) == 1
    if is_ti2v and alone:  # It has no experts, whatever its file is called.
        return Source(dict.fromkeys([HIGH], *parts.values()), True, origin)
    return Source(parts, is_ti2v, origin, lone_expert=alone and named_as_expert)


def join_experts(models: Sequence[str], sources: Sequence[Source]) -> Source:
    parts = {}
    for expert, model, source in zip(EXPERTS, models, sources, strict=True):
        if len(source.parts) > 1 or source.is_pipeline:
            raise Error(f"{model} is a whole model. Give --model just once.")
        if (named := expert_named_by(model)) not in (None, expert):
            raise Error(
                f"{model} is named as the {EXPERTS[str(named)]} expert, but was given as the "
                f"{EXPERTS[expert]} one. Use --model HIGH --model LOW."
            )
        (parts[expert],) = source.parts.values()
    if full_name(models[0]) == full_name(models[1]):
        raise Error(f"{models[0]} was given as both experts. Use --model HIGH --model LOW.")
    return _bare(parts, {"kind": "files", "files": [Path(model).name for model in models]})


def _open_pipeline(repository: Repository) -> Source:
    index = read_index(repository)
    names = [name for name in EXPERTS if lists(index, name)]
    if not names:
        raise Error(f"{repository.describe(INDEX)} lists no transformer. {TOP_FOLDER}")
    source = _bare({name: part_in_folder(repository, name) for name in names}, repository.origin)
    return replace(
        source,
        per_frame_timestep=bool(index.get("expand_timesteps")),
        preset="fastwan" if index["_class_name"] == DISTILLED_PIPELINE else None,
        boundary_ratio=index.get("boundary_ratio"),
        home=repository,
    )
