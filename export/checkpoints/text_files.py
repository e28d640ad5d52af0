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
        raise Error(
            f"{where} is missing; {contents(repository, folder)}. Copy it from the base model."
        )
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
        raise Error(f"{where} is not Unicode text: {error}. Save it as UTF-8.") from None


def read_json(repository: Repository, name: str) -> dict[str, Any]:
    where = repository.describe(name)
    try:
        content = json.loads(read_text(repository, name))
    except json.JSONDecodeError as error:
        # A download that failed is cut short, or holds the server's error page.
        cut = error.pos >= len(error.doc.rstrip()) or error.msg.startswith("Unterminated")
        fix = "Correct that line. JSON has no comments, and no comma after the last entry."
        if cut or "{" not in error.doc or error.doc.lstrip().startswith("<"):
            fix = "It is incomplete: download it again, or undo your edit."
        raise Error(f"{where} is not valid JSON: {error}. {fix}") from None
    if not isinstance(content, dict):
        raise Error(f"{where} does not hold a JSON object. {_ANOTHER}")
    return content
