"""Whether a bundle's files still hold what export wrote.

A file is hashed once. The cache folder then remembers its stamp, which any copy or write changes.
"""

from __future__ import annotations

import logging
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import xxhash
from tqdm import tqdm

from thor_trt.bundle.manifest import COPY_AGAIN, MANIFEST_NAME, Manifest
from thor_trt.errors import Error

_CHUNK_BYTES = 4 << 20
_READERS = 8  # One alone keeps neither an NVMe drive nor the memory busy.

logger = logging.getLogger(__name__)


def checksums(paths: Sequence[Path], label: str) -> dict[Path, str]:
    """XXH128, as `xxhsum -H2` prints it. A progress bar appears after a second."""
    total = sum(path.stat().st_size for path in paths)
    bar = tqdm(desc=label, total=total, unit="B", unit_scale=True, delay=1, mininterval=1)
    with bar, ThreadPoolExecutor(_READERS) as readers:
        return {path: _checksum(path, readers, bar.update) for path in paths}


def check(folder: Path, manifest: Manifest, *, again: bool = False) -> None:
    """Raises Error for a damaged file. Unless `again`, it reads only new or changed ones."""
    expected = {folder / name: x for name, x in manifest.get("checksums", {}).items()}
    try:
        stamps = {path: _stamp(path) for path in expected}
        due = [x for x in expected if again or not _is_kept(_note(expected[x], stamps[x]))]
        for path, found in checksums(due, "Checking the bundle").items():
            if found != expected[path]:
                _note(expected[path], stamps[path]).unlink(missing_ok=True)
                raise Error(f"{path} is damaged: it is not what export wrote. {COPY_AGAIN}")
    except OSError as error:
        raise Error(f"cannot check {folder}: {error}. {COPY_AGAIN}") from None
    _keep([_note(expected[path], stamps[path]) for path in due])


def vouch_for(folder: Path, manifest: Manifest) -> None:
    """For export, which has just hashed the files, so that the first load need not."""
    _keep([_note(x, _stamp(folder / name)) for name, x in manifest["checksums"].items()])


class Watch:
    """Parts are read when they are first needed, and must all come from one export."""

    def __init__(self, folder: Path, manifest: Manifest) -> None:
        self._folder = folder
        self._names = [MANIFEST_NAME, *manifest["files"]]
        self._opened = self._versions()

    def __call__(self) -> None:
        if self._versions() != self._opened:
            raise Error(f"{self._folder} was replaced or changed while it was open. Open it again.")

    def _versions(self) -> list[tuple[int, int]] | None:
        try:
            statuses = [(self._folder / name).stat() for name in self._names]
        except FileNotFoundError:
            return None
        return [(status.st_size, status.st_mtime_ns) for status in statuses]


def _checksum(path: Path, readers: ThreadPoolExecutor, advance: Callable[[int], object]) -> str:
    digest, stride = xxhash.xxh3_128(), 2 * _READERS * _CHUNK_BYTES
    with path.open("rb") as file:
        for start in range(0, path.stat().st_size, stride):
            offsets = range(start, start + stride, _CHUNK_BYTES)
            for chunk in readers.map(lambda x: os.pread(file.fileno(), _CHUNK_BYTES, x), offsets):
                digest.update(chunk)
                advance(len(chunk))
    return digest.hexdigest()


def _stamp(path: Path) -> str:
    status = path.stat()
    return f"{status.st_ino}-{status.st_mtime_ns}-{status.st_ctime_ns}"


def _note(checksum: str, stamp: str) -> Path:
    """An empty file that says that the file with this stamp had this checksum."""
    caches = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    cache = Path(os.environ.get("THOR_TRT_CACHE_DIR") or caches / "thor-trt")
    return cache / "checked" / xxhash.xxh3_128_hexdigest(f"{checksum} {stamp}".encode())


def _is_kept(note: Path) -> bool:
    try:
        return note.exists()
    except OSError:  # A service may be shut out of the home folder. `_keep` will say so.
        return False


def _keep(notes: Sequence[Path]) -> None:
    try:
        for note in notes:
            note.parent.mkdir(parents=True, exist_ok=True)
            note.touch()
    except OSError as error:
        logger.warning(
            "The bundle will be checked at every load (%s). "
            "Set THOR_TRT_CACHE_DIR to a folder that can be written.",
            error,
        )
