"""One line of the doctor's report."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

# A note limits what can be done here, as having no GPU does. A problem breaks what should work.
Level = Literal["ok", "note", "PROBLEM"]


@dataclass(frozen=True)
class Finding:
    subject: str
    fact: str
    level: Level = "ok"
    fix: str = ""


def problem_if(needed: bool) -> Level:
    return "PROBLEM" if needed else "note"
