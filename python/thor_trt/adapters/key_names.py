"""Finds a model's tensors under the names that trainers give them. Needs no torch."""

from __future__ import annotations

import re
from collections.abc import Mapping

# torch's wrappers for compiling, sharding and recomputing. They may sit around any module.
_WRAPPERS = re.compile(r"_(orig_mod|fsdp_wrapped_module|checkpoint_wrapped_module)[._]")
# A prefix with one of these words leads into another model, or to a layer that ours lacks.
_ELSEWHERE = re.compile(r"block|layer|encoder|vace|control|(?<![a-z])(te|t5|clip|vae)(?![a-z])")
_UNDERSCORED = re.compile(r"lora_|lycoris_|[^.]*(\.\w+)?$")


def unwrapped(key: str) -> str:
    return _WRAPPERS.sub("", key) if "_mod" in key else key


class KeyFinder:
    """`spellings` gives the model's key for each name that the tensor goes by."""

    def __init__(self, spellings: Mapping[str, str]) -> None:
        self._keys = {name.replace(".", "_"): key for name, key in spellings.items()}

    def __call__(self, name: str) -> str | None:
        """Behind any prefix, and with dots or underscores between the words."""
        name = unwrapped(name)
        separators = "[._]" if _UNDERSCORED.match(name) else r"\."
        for start in (0, *(found.end() for found in re.finditer(separators, name))):
            if key := self._keys.get(name[start:].replace(".", "_")):
                return None if _ELSEWHERE.search(name[:start]) else key
        return None
