"""Where a Wan export gets its transformers: `--model` and `--base`, or the miniature."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from export.repository import (
    Repository,
    contents,
    names_a_file,
    open_file,
    open_repository,
    read_json,
    require_file,
)
from export.tensor_files import TensorFiles
from export.wan import miniature
from export.wan.catalogue import RELEASES, Release, preset_named_by
from export.wan.config import Config, tensor_shapes
from export.wan.names import EXPERT_FOLDERS, EXPERTS, HIGH, LOW, expert_named_by
from export.wan.options import EXAMPLE_MODEL, Options
from export.wan.part import Part, part_in_file, part_in_folder
from thor_trt.errors import Error

_INDEX = "model_index.json"
_DISTILLED_PIPELINE = "WanDMDPipeline"
_PIPELINES = ("WanPipeline", "WanImageToVideoPipeline", _DISTILLED_PIPELINE)
_TI2V_CHANNELS = 48
_TOP_FOLDER = f"Give the top folder of a Wan checkpoint, such as {EXAMPLE_MODEL}."


@dataclass(frozen=True)
class Source:
    parts: dict[str, Part]
    per_frame_timestep: bool
    vae_stride: tuple[int, int, int]
    origin: dict[str, Any]  # The manifest's `source`.
    preset: str | None = None  # What it is known to be trained for.
    is_pipeline: bool = True  # It has, or names, its text encoder and VAE.
    lora_files: list[TensorFiles] = field(default_factory=list)

    def prepare(self, options: Options) -> None:
        """Applies the options that say how to read the checkpoint."""
        for part in self.parts.values():
            if part.stored:
                part.stored.convention = options.nvfp4_convention
                if options.attention != "vsa":
                    part.stored.shapes = tensor_shapes(part.config)

    def download_bytes(self) -> int:
        models = [part.stored.files for part in self.parts.values() if part.stored]
        return sum(files.download_bytes() for files in models + self.lora_files)

    def fetch(self) -> None:
        """Downloads the weights that are not here yet."""
        for files in self.lora_files:
            files.fetch()
        for part in self.parts.values():
            if part.stored:
                part.stored.open()


def open_source(model: str | Sequence[str] | None, base: str | None = None) -> Source:
    """One `--model`, two, or none for the miniature. Downloads no weights yet."""
    models = [model] if isinstance(model, str) else list(model or ())
    if not models:
        source = _open_miniature()
    elif len(models) == 1 and (release := _release(models[0])):
        source, base = _open_release(release), base or release.base
    else:
        sources = [_open_one(name) for name in models]
        source = sources[0] if len(models) == 1 else _join_experts(models, sources)
        paths = [str(Path(name).absolute()) for name in models]
        source = replace(source, preset=preset_named_by(paths) or source.preset)
    return source if base is None else _with_base(source, base)


def reopen_source(origin: Mapping[str, Any], model: str | Sequence[str] | None = None) -> Source:
    """`model` if it is given, else the checkpoint that a manifest's `source` describes."""
    if model:
        return open_source(model)
    if origin.get("kind") == "hub":
        repository = open_repository(str(origin.get("id")), str(origin.get("revision")))
        files = origin.get("files")
        return _open_files(repository, files) if files else _open_folder(repository, "")
    if origin.get("kind") == "miniature":
        source = _open_miniature()
        if not source.origin.items() <= origin.items():
            raise Error("this bundle holds another release's miniature. Export it again.")
        return source
    names = " and ".join(map(repr, origin.get("files") or [origin.get("name")]))
    raise Error(f"this bundle was exported from {names}. Say where that is with --model.")


def _open_miniature() -> Source:
    name, seed = "t2v", 0
    variant = miniature.VARIANTS[name]
    config = variant.config()
    parts = {
        part: Part(config, miniature.RandomWeights(tensor_shapes(config), part, seed))
        for part in variant.parts
    }
    origin = {"kind": "miniature", "variant": name, "seed": seed, "revision": miniature.REVISION}
    return Source(parts, variant.per_frame_timestep, variant.vae_stride, origin)


def _release(model: str) -> Release | None:
    """A file or folder of the same name wins."""
    release = RELEASES.get(model.lower())
    return None if release and Path(model).exists() else release


def _open_release(release: Release) -> Source:
    repository = open_repository(release.repositories[0])
    for older in release.repositories[1:]:
        if not all(map(repository.has, release.files)):
            repository = open_repository(older)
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
    experts = [expert_named_by(names[0]) or HIGH] if len(names) == 1 else [HIGH, LOW]
    parts = {e: part_in_file(repository, name) for e, name in zip(experts, names, strict=True)}
    return _bare(parts, repository.origin | {"files": list(names)})


def _open_folder(repository: Repository, path: str) -> Source:
    if repository.has(_INDEX):
        return _open_pipeline(repository)
    for folders in (EXPERT_FOLDERS, {HIGH: HIGH, LOW: LOW}):
        if present := {part: name for part, name in folders.items() if repository.names(name)}:
            parts = {part: part_in_folder(repository, name) for part, name in present.items()}
            return _bare(parts, repository.origin)
    return _bare({expert_named_by(path) or HIGH: part_in_folder(repository, "")}, repository.origin)


def _bare(parts: dict[str, Part], origin: dict[str, Any]) -> Source:
    """Transformers with no pipeline around them. Their channels tell the releases apart."""
    config = _shared_config(parts)
    is_ti2v = config["out_channels"] == _TI2V_CHANNELS
    if is_ti2v and len(parts) == 1:  # It has no experts, whatever its file is called.
        parts = dict.fromkeys([HIGH], *parts.values())
    stride = miniature.VARIANTS["ti2v" if is_ti2v else "t2v"].vae_stride
    return Source(parts, is_ti2v, stride, origin, is_pipeline=False)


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


def _read_index(repository: Repository) -> dict[str, Any]:
    where = repository.describe(_INDEX)
    if not repository.has(_INDEX):
        raise Error(f"{where} is missing; {contents(repository)}. Give a diffusers pipeline.")
    index = read_json(repository, _INDEX)
    if index.get("_class_name") not in _PIPELINES:
        raise Error(f"{where} describes a {index.get('_class_name')}, not Wan2.2. {_TOP_FOLDER}")
    if not isinstance(index.get("expand_timesteps") or False, bool):
        raise Error(
            f"{where}: expand_timesteps is {index['expand_timesteps']!r}; use true or false."
        )
    return index


def _open_pipeline(repository: Repository) -> Source:
    index = _read_index(repository)
    names = [name for name in EXPERTS if index.get(name) not in (None, [None, None])]
    if not names:
        raise Error(f"{repository.describe(_INDEX)} lists no transformer. {_TOP_FOLDER}")
    source = _bare({name: part_in_folder(repository, name) for name in names}, repository.origin)
    return replace(
        source,
        per_frame_timestep=bool(index.get("expand_timesteps")),
        vae_stride=_vae_stride(repository) or source.vae_stride,
        preset="fastwan" if index["_class_name"] == _DISTILLED_PIPELINE else None,
        is_pipeline=True,
    )


def _with_base(source: Source, base: str) -> Source:
    if (release := _release(base)) and release.base:
        release = RELEASES[release.base]
    repository = open_repository(release.repositories[0] if release else base)
    _read_index(repository)
    name, ours = f"{HIGH}/config.json", _shared_config(source.parts)
    theirs = read_json(repository, name) if repository.has(name) else {}
    for key in ("in_channels", "out_channels", "text_dim"):
        if (theirs.get(key) or ours[key]) != ours[key]:
            raise Error(
                f"{repository.describe(name)} has {key} {theirs[key]}, and --model has "
                f"{ours[key]}. Give --base the pipeline that this model was made from."
            )
    return replace(
        source,
        vae_stride=_vae_stride(repository) or source.vae_stride,
        origin=source.origin | {"base": repository.origin},
        is_pipeline=True,
    )


def _vae_stride(repository: Repository) -> tuple[int, int, int] | None:
    name = "vae/config.json"
    if not repository.has(name):
        return None
    vae = read_json(repository, name)
    temporal, spatial = vae.get("scale_factor_temporal", 4), vae.get("scale_factor_spatial", 8)
    if any(type(factor) is not int or factor < 1 for factor in (temporal, spatial)):
        raise Error(f"{repository.describe(name)}: the scale factors must be positive integers.")
    return temporal, spatial, spatial
