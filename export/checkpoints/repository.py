"""Finds the files that the user names: in a folder, or on the Hugging Face Hub."""

from __future__ import annotations

import re
from pathlib import Path

from export.checkpoints.folder import Folder
from export.checkpoints.hub import Hub, open_hub
from thor_trt import command_line
from thor_trt.bundle.manifest import MANIFEST_NAME
from thor_trt.errors import Error, abridge

_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)
_WEIGHT_SUFFIXES = (".safetensors", ".sft", ".gguf", ".ckpt", ".pt", ".pth")

Repository = Folder | Hub


def open_repository(model: str, revision: str | None = None) -> Repository:
    """`model` is a folder if one exists there, else a Hub id. `revision` is a Hub commit."""
    path = command_line.path(model)
    if model and path.is_dir():
        if (path / MANIFEST_NAME).is_file() and any(path.glob("*.onnx")):
            raise Error(f"{model} is a bundle that export wrote. Give --model a checkpoint.")
        return Folder(path, {"kind": "folder", "name": path.resolve().name})
    if path.is_file():
        raise Error(f"{model} is a file. Give --model a checkpoint's folder or Hugging Face id.")
    if not _HUB_ID.fullmatch(model):
        raise Error(
            f"there is no folder {model!r}. Give --model a checkpoint's folder, or a Hugging Face "
            "id of the form owner/name."
        )
    return open_hub(model, revision)


def names_a_file(model: str) -> bool:
    path = command_line.path(model)
    return path.is_file() or (not path.is_dir() and model.lower().endswith(_WEIGHT_SUFFIXES))


def is_gguf(name: str) -> bool:
    return name.lower().endswith(".gguf")


def open_file(file: str) -> tuple[Repository, str]:
    """`file` is a path if one exists there, else owner/name/path on the Hub."""
    path = command_line.path(file)
    if path.is_file():
        return Folder(path.parent, {"kind": "files"}), path.name
    repo_id, name = "/".join(file.split("/")[:2]), "/".join(file.split("/")[2:])
    if not name or not _HUB_ID.fullmatch(repo_id) or Path(path.parts[0]).exists():
        raise Error(
            f"there is no file {file!r}. Give the file's path, or its place on the "
            "Hugging Face Hub as owner/name/path."
        )
    repository = open_hub(repo_id, None)
    require_file(repository, name)
    return repository, name


def require_file(repository: Repository, name: str) -> None:
    if not repository.has(name):
        there = contents(repository, name.rpartition("/")[0])
        raise Error(f"{repository.describe(name)} is missing; {there}. Name one of its files.")


def contents(repository: Repository, folder: str = "") -> str:
    """Says what is there, for a message about something that is not."""
    return f"the folder holds {abridge(repository.names(folder)) or 'nothing'}"
