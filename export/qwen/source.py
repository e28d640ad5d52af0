"""Where a Qwen export gets its config, weights and tokenizer: a checkpoint, or the miniature."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer

from export.checkpoints.repository import (
    Repository,
    contents,
    names_a_file,
    open_file,
    open_repository,
)
from export.checkpoints.stored_weights import StoredWeights
from export.checkpoints.tensor_files import check_named_file, find_files, refuse_other_formats
from export.checkpoints.text_files import read_json
from export.checkpoints.tokenizer_files import load_tokenizer
from export.checkpoints.weights import Weights
from export.qwen import miniature
from export.qwen.checkpoint import QwenCheckpoint
from export.qwen.config import Config, parse_config
from export.qwen.generation import GENERATION_FILE, Generation, end_tokens, parse_generation
from export.qwen.limits import check_kernel_limits
from export.qwen.options import EXAMPLE_MODEL, RELEASES
from export.qwen.rope import notes_on_rope
from export.qwen.shapes import tensor_shapes
from export.qwen.tokenizer import bundle_files
from thor_trt.bundle.manifest import TOKENIZER_NAME
from thor_trt.errors import Error

_MINIATURE = {"kind": "miniature", "revision": miniature.REVISION}
_ADAPTER = "adapter_config.json"  # transformers applies it when it loads the folder.
# Qwen3.5's configs list only the first, though a turn ends with the second.
_STOP_MARKERS = ("<|endoftext|>", "<|im_end|>")


@dataclass(frozen=True)
class Source:
    config: Config
    weights: Weights
    text_files: dict[str, bytes]  # The tokenizer and the chat template, where there are any.
    generation: Generation
    origin: dict[str, Any]  # The manifest's `source`.
    tokenizer: Any = None  # transformers' own, for a checkpoint that has one.
    stored: StoredWeights | None = None  # The files behind `weights`.
    skipped: Sequence[str] = ()  # The purpose of each tensor that is left out.
    notes: Sequence[str] = ()  # About its config.

    def download_bytes(self) -> int:
        return self.stored.files.download_bytes() if self.stored else 0

    def fetch(self, nvfp4_convention: str | None = None) -> None:
        """Downloads the weights that are not here yet, and settles how to read them."""
        if self.stored:
            self.stored.convention = nvfp4_convention
            self.stored.open()


def open_source(model: str | None) -> Source:
    """What --model names, or the miniature for None. Downloads no weights yet."""
    if model is not None:
        if names_a_file(model):
            return _open_checkpoint(_folder_around(model))
        if model.lower() in RELEASES and not Path(model).is_dir():
            model = RELEASES[model.lower()]
        elif "/" not in model and not Path(model).exists():
            raise Error(
                f"there is no folder {model!r}. Give --model a checkpoint's folder, a Hugging Face "
                f"id of the form owner/name, or one of {', '.join(RELEASES)}."
            )
        return _open_checkpoint(open_repository(model))
    files, weights = (
        miniature.text_files(),
        miniature.RandomWeights(tensor_shapes(miniature.CONFIG)),
    )
    name = "the miniature"
    generation = parse_generation(miniature.GENERATION, _marker_ids(files), name)
    return Source(miniature.CONFIG, weights, files, generation, _MINIATURE)


def reopen_source(origin: Mapping[str, Any], model: str | None = None) -> Source:
    """`model` if it is given, else the checkpoint that a manifest's `source` describes."""
    if model is not None or origin == _MINIATURE:
        return open_source(model)
    if origin.get("kind") == "hub":
        return _open_checkpoint(open_repository(str(origin.get("id")), str(origin.get("revision"))))
    if origin.get("kind") == "miniature":
        raise Error("this bundle holds another release's miniature. Export it again.")
    raise Error(
        f"this bundle was exported from a folder named {origin.get('name')!r}. "
        "Say where that is with --model."
    )


def _folder_around(file: str) -> Repository:
    """The config and the tokenizer lie beside the weights, so a file stands for its folder."""
    check_named_file(file, file)
    repository, name = open_file(file)
    with contextlib.suppress(Error):
        if repository.has("config.json") and name in find_files(repository, "", "model"):
            is_local = repository.origin["kind"] == "files"
            return open_repository(repository.describe("")) if is_local else repository
    raise Error(
        f"{file} is not the model of a transformers checkpoint. Put it in a folder of its own, "
        "with its config.json and tokenizer.json."
    )


def _open_checkpoint(repository: Repository) -> Source:
    where = repository.describe("config.json")
    if not repository.has("config.json"):
        if not any(name.endswith(".safetensors") for name in repository.names()):
            for name in repository.names():
                refuse_other_formats(name, repository.describe(name))
        raise Error(
            f"{where} is missing; {contents(repository)}. Give --model the top folder of a "
            f"transformers checkpoint, such as {EXAMPLE_MODEL}."
        )
    if repository.has(_ADAPTER):
        raise Error(
            f"{repository.describe(_ADAPTER)} adds an adapter to this model, and export would "
            "leave it out. Merge it with PEFT's merge_and_unload and save to a new folder, or "
            "remove that file to export the weights as they are."
        )
    stored = read_json(repository, "config.json")
    config = parse_config(stored, where)
    check_kernel_limits(config)
    tokenizer = load_tokenizer(repository, stored)
    files = {} if tokenizer is None else bundle_files(tokenizer, repository.describe(""))
    stops = _marker_ids(files)
    stops |= end_tokens(stored) | end_tokens(stored.get("text_config"))
    generation = parse_generation(
        _optional_json(repository, GENERATION_FILE), stops, repository.describe(GENERATION_FILE)
    )
    weights = QwenCheckpoint(repository, config)
    weights.stored.quantization_config = {  # They say only who wrote it.
        "config.json": stored.get("quantization_config"),
        "hf_quant_config.json": _optional_json(repository, "hf_quant_config.json"),
    }
    return Source(
        weights.config,
        weights,
        files,
        generation,
        repository.origin,
        tokenizer,
        weights.stored,
        weights.skipped,
        list(notes_on_rope(stored)),
    )


def _optional_json(repository: Repository, name: str) -> dict[str, Any]:
    return read_json(repository, name) if repository.has(name) else {}


def _marker_ids(files: Mapping[str, bytes]) -> set[int]:
    if TOKENIZER_NAME not in files:
        return set()
    tokenizer = Tokenizer.from_buffer(files[TOKENIZER_NAME])
    return {index for index in map(tokenizer.token_to_id, _STOP_MARKERS) if index is not None}
