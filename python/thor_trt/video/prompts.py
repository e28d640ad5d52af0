"""Prompts are cleaned as they were when Wan was trained."""

from __future__ import annotations

import html
import re
from pathlib import Path

import ftfy

from thor_trt.errors import Error
from thor_trt.limits import MAX_PROMPT_CHARACTERS, read_limited

MAX_PROMPT_FILE_BYTES = 1 << 20

# Unicode's White_Space. Python's own \s also takes the four separator controls.
_SPACES = re.compile(r"[^\S\x1c-\x1f]+")


def clean_prompt(prompt: object, name: str = "the prompt") -> str:
    """Repairs wrongly decoded text, resolves HTML entities and collapses white space."""
    if not isinstance(prompt, str):
        raise Error(f"{name} must be one string, not {type(prompt).__name__}.")
    if len(prompt) > MAX_PROMPT_CHARACTERS:
        raise Error(
            f"{name} has {len(prompt)} characters, and the limit is {MAX_PROMPT_CHARACTERS}. "
            "Shorten it: Wan reads only its first few hundred words."
        )
    return _SPACES.sub(" ", html.unescape(html.unescape(ftfy.fix_text(prompt)))).strip()


def read_prompts(path: Path) -> list[str]:
    """One on each line that is not blank."""
    not_utf8 = Error(f"{path} is not UTF-8 text. Save it as UTF-8.")
    try:
        text = read_limited(path, MAX_PROMPT_FILE_BYTES).decode("utf-8-sig")
    except OSError as error:
        raise Error(f"cannot read the prompts in {path}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise not_utf8 from None
    if "\0" in text:  # As in UTF-16 without a byte order mark.
        raise not_utf8
    if not (prompts := [x.strip() for x in re.split(r"[\r\n]", text) if clean_prompt(x)]):
        raise Error(f"{path} holds no prompt. Write one on each line.")
    return prompts
