"""Where a Wan export gets its models: `--model` and `--base`, or the miniature."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from export.repository import Repository, names_a_file, open_file, open_repository, require_file
from export.tensor_files import TensorFiles
from export.wan import miniature
from export.wan.base import Base
from export.wan.base_choice import (
    DISTILLED_PIPELINE,
    INDEX,
    NO_BASE,
    TOP_FOLDER,
    Choice,
    choose_base,
    lists,
    read_index,
    take_base,
)
from export.wan.catalogue import RELEASES, Release, preset_named_by, release_named
from export.wan.config import Config, tensor_shapes, variant_of
from export.wan.names import EXPERT_FOLDERS, EXPERTS, HIGH, LOW, expert_named_by
from export.wan.options import Options
from export.wan.part import Part, part_in_file, part_in_folder
from thor_trt.errors import Error


@dataclass(frozen=True)
class Source:
    parts: dict[str, Part]  # The transformers.
    per_frame_timestep: bool
    origin: dict[str, Any]  # The manifest's `source`.
    preset: str | None = None  # What it is known to be trained for.
    home: Repository | None = None  # The folder that --model named.
    lone_expert: bool = False  # Its one transformer is named as one of two.
    base: Base | None = None
    boundary_ratio: float | None = None
    notes: tuple[str, ...] = ()
    lora_files: list[TensorFiles] = field(default_factory=list)

    @property
    def is_pipeline(self) -> bool:
        return self.home is not None and self.home.has(INDEX)

    @property
    def architecture(self) -> str:
        return variant_of(_shared_config(self.parts))

    @property
    def variant(self) -> str:
        """TI2V's architecture takes an image only with a timestep for each frame."""
        return (
            "t2v"
            if self.architecture == "ti2v" and not self.per_frame_timestep
            else self.architecture
        )

    @property
    def vae_stride(self) -> tuple[int, int, int]:
        usual = (4, 16, 16) if self.architecture == "ti2v" else (4, 8, 8)
        return self.base.vae_stride if self.base else usual

    def prepare(self, options: Options) -> None:
        """Applies the options that say how to read the checkpoint."""
        for part in self.parts.values():
            if part.stored:
                part.stored.convention = options.nvfp4_convention
                if options.attention != "vsa":
                    part.stored.shapes = tensor_shapes(part.config)

    def download_bytes(self) -> int:
        models = [part.stored.files for part in self._models() if part.stored]
        return sum(files.download_bytes() for files in models + self.lora_files)

    def fetch(self) -> None:
        """Downloads the weights that are not here yet."""
        for files in self.lora_files:
            files.fetch()
        for part in self._models():
            if part.stored:
                part.stored.open()

    def _models(self) -> list[Part]:
        return [
            *self.parts.values(),
            *([self.base.text_encoder, self.base.vae] if self.base else ()),
        ]


def open_source(model: str | Sequence[str] | None, base: str | None = None) -> Source:
    """One `--model`, two, or none for the miniature. Downloads no weights yet."""
    models = [model] if isinstance(model, str) else list(model or ())
    if not models:
        source = _open_miniature()
        if base is None:
            rest, variant = miniature.base(), miniature.VARIANTS[source.variant]
            return _with_base(source, Choice(rest, variant.boundary_ratio, None))
    elif len(models) == 1 and (release := release_named(models[0])):
        source, base = _open_release(release), base or release.base
    else:
        sources = [_open_one(name) for name in models]
        source = sources[0] if len(models) == 1 else _join_experts(models, sources)
        paths = [str(Path(name).absolute()) for name in models]
        source = replace(source, preset=preset_named_by(paths) or source.preset)
    return _with_base(source, choose_base(base, source.home, _shared_config(source.parts)))


def reopen_source(
    origin: Mapping[str, Any], model: str | Sequence[str] | None = None, base: str | None = None
) -> Source:
    """What a manifest's `source` describes, but for `model` and `base` where they are given."""
    recorded = origin.get("base") if base is None else None
    if recorded:
        if not isinstance(recorded, dict) or recorded.get("kind") != "hub":
            name = recorded.get("name") if isinstance(recorded, dict) else recorded
            raise Error(f"this bundle's base was {name!r}. Say where that is with --base.")
        source = reopen_source(origin, model, NO_BASE)
        return _with_base(source, take_base(_reopen(recorded), _shared_config(source.parts)))
    if model:
        return open_source(model, base)
    if origin.get("kind") == "hub":
        repository, files = _reopen(origin), origin.get("files")
        source = _open_files(repository, files) if files else _open_folder(repository, "")
        return _with_base(source, choose_base(base, source.home, _shared_config(source.parts)))
    if origin.get("kind") == "miniature":
        if not _open_miniature().origin.items() <= origin.items():
            raise Error("this bundle holds another release's miniature. Export it again.")
        return open_source(None, base)
    names = " and ".join(map(repr, origin.get("files") or [origin.get("name")]))
    raise Error(f"this bundle was exported from {names}. Say where that is with --model.")


def _reopen(origin: Mapping[str, Any]) -> Repository:
    return open_repository(str(origin.get("id")), str(origin.get("revision")))


def _open_miniature() -> Source:
    name, seed = "t2v", 0
    variant = miniature.VARIANTS[name]
    config = variant.config()
    parts = {
        part: Part(config, miniature.RandomWeights(tensor_shapes(config), part, seed))
        for part in variant.parts
    }
    origin = {"kind": "miniature", "variant": name, "seed": seed, "revision": miniature.REVISION}
    return Source(parts, variant.per_frame_timestep, origin)


def _open_release(release: Release) -> Source:
    *newer, oldest = release.repositories
    for name in newer:
        with contextlib.suppress(Error):  # Offline, only the older one may be in the cache.
            if all(map((repository := open_repository(name)).has, release.files)):
                break
    else:
        repository = open_repository(oldest)
    source = (
        _open_files(repository, release.files) if release.files else _open_folder(repository, "")
    )
    return replace(source, preset=release.preset)


def _open_one(model: str) -> Source:
    if names_a_file(model):
        repository, name = open_file(model)
        return _open_files(repository, [name])
    if re.fullmatch(r"\w[\w.-]*", model) and not Path(model).is_dir():
        raise Error(
            f"there is no folder {model!r}. Give --model a folder, a safetensors file, a Hugging "
            f"Face id of the form owner/name, or alone one of {', '.join(RELEASES)}."
        )
    return _open_folder(open_repository(model), str(Path(model).absolute()))


def _open_files(repository: Repository, names: Sequence[str]) -> Source:
    for name in names:
        require_file(repository, name)
    named = expert_named_by(names[0])
    experts = [named or HIGH] if len(names) == 1 else [HIGH, LOW]
    parts = {e: part_in_file(repository, name) for e, name in zip(experts, names, strict=True)}
    return _bare(parts, repository.origin | {"files": list(names)}, named is not None)


def _open_folder(repository: Repository, path: str) -> Source:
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
    is_ti2v, alone = variant_of(_shared_config(parts)) == "ti2v", len(parts) == 1
    if is_ti2v and alone:  # It has no experts, whatever its file is called.
        return Source(dict.fromkeys([HIGH], *parts.values()), True, origin)
    return Source(parts, is_ti2v, origin, lone_expert=alone and named_as_expert)


def _join_experts(models: Sequence[str], sources: Sequence[Source]) -> Source:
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
    if models[0] == models[1]:
        raise Error(f"{models[0]} was given as both experts. Use --model HIGH --model LOW.")
    return _bare(parts, {"kind": "files", "files": [Path(model).name for model in models]})


def _shared_config(parts: Mapping[str, Part]) -> Config:
    first, *others = (part.config for part in parts.values())
    for key in ("in_channels", "out_channels", "text_dim"):
        if others and first[key] != others[0][key]:
            raise Error(
                f"the two experts have {key} {first[key]} and {others[0][key]}, so they are of "
                "different models. Give both experts of one model."
            )
    return first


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


def _with_base(source: Source, choice: Choice | None) -> Source:
    if choice is None:
        return source
    choice.base.check_fits(_shared_config(source.parts))
    notes, boundary = [choice.note] if choice.note else [], source.boundary_ratio
    if source.home and source.is_pipeline:  # Its own boundary holds, whatever its base.
        if boundary is None and len(source.parts) == 2:
            raise Error(
                f"{source.home.describe(INDEX)} has two experts and no boundary_ratio between "
                "them, so the second would never run. Wan's is 0.875 for T2V and 0.9 for I2V."
            )
    elif len(source.parts) == 2 or source.lone_expert:
        if (boundary := choice.boundary_ratio) is None:
            raise Error(
                "--model is of two experts, and the base has no boundary_ratio between them. "
                "Give --base the pipeline that this model was made from."
            )
    elif choice.boundary_ratio is not None:
        notes.append("Note: the base has two experts; this one transformer will run every step.")
    if boundary and len(source.parts) == 1:
        notes.append("Note: this is one expert of two. A video needs --model HIGH --model LOW.")
    origin = source.origin | ({"base": choice.origin} if choice.origin else {})
    return replace(
        source, base=choice.base, boundary_ratio=boundary, origin=origin, notes=tuple(notes)
    )
