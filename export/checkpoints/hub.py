"""A repository on the Hugging Face Hub, or its copy in the cache."""

from __future__ import annotations

import json
import logging
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import quote

from export.checkpoints.folder import Folder
from thor_trt.errors import Error

logger = logging.getLogger(__name__)
_TIMEOUT_SECONDS = 10
# With no network, each repository costs the sum of the waits before its cached copy is used.
_RETRIES, _FIRST_WAIT_SECONDS = 3, 0.5
_LENGTH_BYTES = 8  # A safetensors file starts with its header's length.
_USUAL_HEADER_BYTES, MAX_HEADER_BYTES = 100_000, 25_000_000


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
        start = self.first_bytes(name, _USUAL_HEADER_BYTES)
        end = _LENGTH_BYTES + int.from_bytes(start[:_LENGTH_BYTES], "little")
        if len(start) < end <= min(self.sizes[name], MAX_HEADER_BYTES):
            start = self.first_bytes(name, end)
        try:
            header = json.loads(start[_LENGTH_BYTES:end])
            metadata = header.pop("__metadata__", None)
            fields = ("dtype", "shape", "data_offsets")
            entries = {key: {x: entry[x] for x in fields} for key, entry in header.items()}
        except (ValueError, KeyError, TypeError, AttributeError):
            raise Error(
                f"cannot read {self.describe(name)}: it is not a safetensors file. Name another "
                "with --model."
            ) from None
        return entries | {"__metadata__": metadata}

    def first_bytes(self, name: str, count: int) -> bytes:
        from huggingface_hub import hf_hub_url

        with _hub_errors(f"cannot read {self.describe(name)}"):
            url = hf_hub_url(self.id, name, revision=self.revision)
            return _get(url, {"Range": f"bytes=0-{count - 1}"})


def download_folder() -> Path:
    from huggingface_hub import constants

    return Path(constants.HF_HUB_CACHE)


def open_hub(repo_id: str, revision: str | None) -> Hub | Folder:
    from huggingface_hub import ModelInfo, constants
    from huggingface_hub.utils import validate_repo_id

    commit = f"/revision/{quote(revision, safe='')}" if revision else ""
    try:
        with _hub_errors(f"{repo_id} is not a folder, and cannot be read from the Hub"):
            validate_repo_id(repo_id)
            listing = _get(f"{constants.ENDPOINT}/api/models/{repo_id}{commit}?blobs=true")
            info = ModelInfo(**json.loads(listing))
    except _Unreachable:
        if cached := _cached_snapshot(repo_id, revision):
            logger.warning("The Hub cannot be reached: using the cached copy of %s.", repo_id)
            return cached
        raise
    sizes = {file.rfilename: file.size or 0 for file in info.siblings or ()}
    return Hub(repo_id, str(info.sha), sizes)


def _get(url: str, headers: dict[str, str] | None = None) -> bytes:
    """The client retries its downloads, but its calls for a listing or a header try only once."""
    from huggingface_hub.utils import build_hf_headers, hf_raise_for_status, http_backoff

    response = http_backoff(
        "GET",
        url,
        headers=build_hf_headers(headers=headers),
        timeout=_TIMEOUT_SECONDS,
        max_retries=_RETRIES,
        base_wait_time=_FIRST_WAIT_SECONDS,
    )
    hf_raise_for_status(response)
    return response.content


def _cached_snapshot(repo_id: str, revision: str | None) -> Folder | None:
    from huggingface_hub import CacheNotFound, scan_cache_dir

    try:
        repositories = scan_cache_dir(download_folder()).repos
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
    # Its HTTP client's exceptions share no base with OSError, and differ between its releases.
    except Exception as error:
        reason = str(error).strip().partition("\n")[0].rstrip(".") or type(error).__name__
        raise _Unreachable(
            f"{what}: {reason}. Check the network and try again, or give --model a local folder."
        ) from None
