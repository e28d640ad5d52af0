"""A repository on the Hugging Face Hub, or its copy in the cache."""

from __future__ import annotations

import logging
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from export.checkpoints.folder import Folder
from thor_trt.errors import Error

logger = logging.getLogger(__name__)
_LISTING_TIMEOUT_SECONDS = 10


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


def download_folder() -> Path:
    from huggingface_hub import constants

    return Path(constants.HF_HUB_CACHE)


def open_hub(repo_id: str, revision: str | None) -> Hub | Folder:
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
