"""A checkpoint's configs and other text."""

from __future__ import annotations

import json
from typing import Any

from export.checkpoints.repository import Repository, contents
from thor_trt.errors import Error, amount
from thor_trt.limits import MAX_TEXT_FILE_BYTES, read_limited

LFS_POINTER = b"version https://git-lfs"  # How one starts.
_ANOTHER = "Check the file, or use another checkpoint."


def read_text(repository: Repository, name: str) -> str:
    """A file's text, in whichever Unicode encoding an editor left it."""
    where = repository.describe(name)
    if not repository.has(name):
        folder = name.rpartition("/")[0]
        raise Error(f"{where} is missing; {contents(repository, folder)}. Download it again.")
    if repository.download_bytes([name]) > MAX_TEXT_FILE_BYTES:
        raise Error(f"{where} is past the limit of {amount(MAX_TEXT_FILE_BYTES)}. {_ANOTHER}")
    try:
        data = read_limited(repository.fetch(name), MAX_TEXT_FILE_BYTES)
    except OSError as error:
        raise Error(f"cannot read {where}: {error.strerror}. {_ANOTHER}") from None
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
    except ValueError as error:
        raise Error(
            f"{where} is not valid JSON: {error}. Correct that if you edited the file; otherwise "
            "download it again."
        ) from None
    if not isinstance(content, dict):
        raise Error(f"{where} does not hold a JSON object. Download it again.")
    return content
