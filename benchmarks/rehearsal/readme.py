"""The commands that the README gives for real models."""

from __future__ import annotations

import re
import shlex
from pathlib import Path

from thor_trt.errors import Error

ROOT = Path(__file__).resolve().parents[2]

_STARTS = {
    "doctor": "thor-trt doctor",
    "export wan22": "python -m export wan22 --model",
    "generate": "thor-trt generate",
    "export qwen3-next": "python -m export qwen3-next --model",
    "chat": "thor-trt chat",
}


def commands() -> dict[str, list[str]]:
    """By stage, the words of the first such command in a block of shell."""
    blocks = re.findall(r"^```sh\n(.*?)^```", (ROOT / "README.md").read_text(), re.M | re.S)
    lines = "".join(blocks).replace("\\\n", "").splitlines()
    found = {}
    for stage, start in _STARTS.items():
        if (line := next((x for x in lines if x.startswith(start)), None)) is None:
            raise Error(f"README.md has no `{start}` to rehearse. Update {Path(__file__).name}.")
        found[stage] = shlex.split(line, comments=True)
    return found
