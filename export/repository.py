"""The files of a checkpoint, in a folder or on the Hugging Face Hub."""

from __future__ import annotations

import json
import logging
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from thor_trt.errors import Error

logger = logging.getLogger(__name__)

LFS_POINTER = b"version https://git-lfs"  # How one starts.

_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)
_LISTING_TIMEOUT_SECONDS = 10
_LISTED_NAMES = 8
_WEIGHT_SUFFIXES = (".safetensors", ".sft", ".gguf", ".ckpt", ".pt", ".pth")


@dataclass(frozen=True)
class Folder:
    path: Path
    origin: dict[str, Any]  # What a manifest may say about it: never a path.

    def describe(self, name: str) -> str:
        return str(self.path / name)

    def has(self, name: str) -> bool:
        return (self.path / name).is_file()

    def names(self, folder: str = "") -> list[str]:
        return sorted(path.name for path in (self.path / folder).glob("[!.]*") if path.exists())

    def download_bytes(self, names: Iterable[str]) -> int:
        return 0

    def fetch(self, name: str) -> Path:
        return self.path / name


@dataclass(frozen=True)
class Hub:
    """One commit of a repository. A file is downloaded only when it is fetched."""

    id: str
    revision: str
    sizes: dict[str, int]

    @property
    def origin(self) -> dict[str, Any]:
        return {"kind": "hub", "id": self.id, "revision": self.revision}

    def describe(self, name: str) -> str:
        return f"{self.id}/{name}".rstrip("/")

    def has(self, name: str) -> bool:
        return name in self.sizes

    def names(self, folder: str = "") -> list[str]:
        inside = (Path(name) for name in self.sizes if Path(name).is_relative_to(folder))
        return sorted({path.relative_to(folder).parts[0] for path in inside})

    def download_bytes(self, names: Iterable[str]) -> int:
        from huggingface_hub import try_to_load_from_cache

        return sum(
            self.sizes[name]
            for name in names
            if not isinstance(try_to_load_from_cache(self.id, name, revision=self.revision), str)
        )

    def fetch(self, name: str) -> Path:
        from huggingface_hub import hf_hub_download

        with _hub_errors(f"cannot download {self.describe(name)}"):
            return Path(hf_hub_download(self.id, name, revision=self.revision))

    def safetensors_header(self, name: str) -> dict[str, Any]:
        """As the file holds it, but without downloading the file."""
        from huggingface_hub import HfApi

        with _hub_errors(f"cannot read {self.describe(name)}"):
            found = HfApi().parse_safetensors_file_metadata(self.id, name, revision=self.revision)
        entries = {key: vars(entry) for key, entry in found.tensors.items()}
        return entries | {"__metadata__": found.metadata}


Repository = Folder | Hub


def open_repository(model: str, revision: str | None = None) -> Repository:
    """`model` is a folder if one exists there, else a Hub id. `revision` is a Hub commit."""
    path = Path(os.path.expanduser(model))  # noqa: PTH111 (Path's raises for an unknown user)
    if model and path.is_dir():
        return Folder(path, {"kind": "folder", "name": path.resolve().name})
    if path.is_file():
        raise Error(f"{model} is a file. Give --model a checkpoint's folder or Hugging Face id.")
    if not _HUB_ID.fullmatch(model):
        raise Error(
            f"there is no folder {model!r}. Give --model a checkpoint's folder, or a Hugging Face "
            "id of the form owner/name."
        )
    return _open_hub(model, revision)


def names_a_file(model: str) -> bool:
    path = Path(os.path.expanduser(model))  # noqa: PTH111
    return path.is_file() or (not path.is_dir() and model.lower().endswith(_WEIGHT_SUFFIXES))


def open_file(file: str) -> tuple[Repository, str]:
    """`file` is a path if one exists there, else owner/name/path on the Hub."""
    path = Path(os.path.expanduser(file))  # noqa: PTH111
    if path.is_file():
        return Folder(path.parent, {"kind": "files"}), path.name
    repo_id, name = "/".join(file.split("/")[:2]), "/".join(file.split("/")[2:])
    if not name or not _HUB_ID.fullmatch(repo_id) or Path(path.parts[0]).exists():
        raise Error(
            f"there is no file {file!r}. Give a safetensors file's path, or its place on the "
            "Hugging Face Hub as owner/name/path."
        )
    repository = _open_hub(repo_id, None)
    require_file(repository, name)
    return repository, name


def require_file(repository: Repository, name: str) -> None:
    if not repository.has(name):
        there = contents(repository, name.rpartition("/")[0])
        raise Error(f"{repository.describe(name)} is missing; {there}. Name one of its files.")


def download_folder() -> Path:
    from huggingface_hub import constants

    return Path(constants.HF_HUB_CACHE)


def read_text(repository: Repository, name: str) -> str:
    """A file's text, in whichever Unicode encoding an editor left it."""
    where = repository.describe(name)
    if not repository.has(name):
        folder = name.rpartition("/")[0]
        raise Error(f"{where} is missing; {contents(repository, folder)}. Download it again.")
    data = repository.fetch(name).read_bytes()
    if data.startswith(LFS_POINTER):
        raise Error(f"{where} is only a Git LFS pointer. Run `git lfs pull`.")
    try:
        return data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        raise Error(f"{where} is not Unicode text: {error}. Download it again.") from None


def read_json(repository: Repository, name: str) -> dict[str, Any]:
    where = repository.describe(name)
    try:
        content = json.loads(read_text(repository, name))
    except (ValueError, RecursionError) as error:
        raise Error(f"{where} is not valid JSON: {error}. Download it again.") from None
    if not isinstance(content, dict):
        raise Error(f"{where} does not hold a JSON object. Download it again.")
    return content


def contents(repository: Repository, folder: str = "") -> str:
    """Says what is there, for a message about something that is not."""
    return f"the folder holds {abridge(repository.names(folder)) or 'nothing'}"


def abridge(names: list[str]) -> str:
    rest = len(names) - _LISTED_NAMES
    return ", ".join(names[:_LISTED_NAMES]) + (f" and {rest} more" if rest > 0 else "")


def _open_hub(repo_id: str, revision: str | None) -> Repository:
    from huggingface_hub import HfApi

    try:
        with _hub_errors(f"{repo_id} is not a folder, and cannot be read from the Hub"):
            info = HfApi().model_info(
                repo_id, revision=revision, files_metadata=True, timeout=_LISTING_TIMEOUT_SECONDS
            )
    except _Unreachable:
        if cached := _cached_snapshot(repo_id, revision):
            logger.warning("The Hub cannot be reached: using the cached copy of %s.", repo_id)
            return cached
        raise
    sizes = {file.rfilename: file.size or 0 for file in info.siblings or ()}
    return Hub(repo_id, str(info.sha), sizes)


def _cached_snapshot(repo_id: str, revision: str | None) -> Folder | None:
    from huggingface_hub import CacheNotFound, scan_cache_dir

    try:
        repositories = scan_cache_dir().repos
    except CacheNotFound:
        return None
    snapshots = [
        snapshot
        for repository in repositories
        if (repository.repo_type, repository.repo_id) == ("model", repo_id)
        for snapshot in repository.revisions
        if revision in (None, snapshot.commit_hash)
    ]
    if not snapshots:
        return None
    newest = max(snapshots, key=lambda snapshot: snapshot.last_modified)
    return Folder(newest.snapshot_path, Hub(repo_id, newest.commit_hash, {}).origin)


class _Unreachable(Error):
    pass


@contextmanager
def _hub_errors(what: str) -> Iterator[None]:
    from huggingface_hub import errors

    try:
        yield
    except errors.GatedRepoError:
        raise Error(f"{what}: it is gated. Accept its terms and run `hf auth login`.") from None
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        raise Error(
            f"{what}: there is no such repository. Check the spelling; for a private one, run "
            "`hf auth login`."
        ) from None
    except errors.RevisionNotFoundError:
        raise Error(f"{what}: the commit is gone. Name a checkpoint with --model.") from None
    except errors.SafetensorsParsingError:
        raise Error(f"{what}: it is not a safetensors file. Name another with --model.") from None
    # Its HTTP client's exceptions share no base with OSError, and differ between its releases.
    except Exception as error:
        reason = str(error).strip().partition("\n")[0].rstrip(".") or type(error).__name__
        raise _Unreachable(
            f"{what}: {reason}. Check the network and try again, or give --model a local folder."
        ) from None
