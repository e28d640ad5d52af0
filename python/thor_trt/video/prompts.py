"""Prompts are cleaned as they were when Wan was trained."""

from __future__ import annotations

import html
import re

import ftfy

from thor_trt.errors import Error
from thor_trt.limits import MAX_PROMPT_CHARACTERS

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
