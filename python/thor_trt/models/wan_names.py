"""Wan's two sets of tensor names, and what a file's name says about its expert."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable
from pathlib import PurePath

from thor_trt import command_line

HIGH, LOW = "transformer", "transformer_2"
EXPERTS = {HIGH: "high-noise", LOW: "low-noise"}
EXPERT_FOLDERS = {HIGH: "high_noise_model", LOW: "low_noise_model"}  # In the original layout.
GATE = "to_gate_compress"  # A block's extra layer in the checkpoints that were trained with VSA.

# The original repository's, which LightX2V and ComfyUI also use, and diffusers'.
_OUTSIDE_BLOCKS = (
    ("time_embedding.0", "condition_embedder.time_embedder.linear_1"),
    ("time_embedding.2", "condition_embedder.time_embedder.linear_2"),
    ("time_projection.1", "condition_embedder.time_proj"),
    ("text_embedding.0", "condition_embedder.text_embedder.linear_1"),
    ("text_embedding.2", "condition_embedder.text_embedder.linear_2"),
    ("head.head", "proj_out"),
    ("head.modulation", "scale_shift_table"),
)
_IN_ATTENTION = {"q": "to_q", "k": "to_k", "v": "to_v", "o": "to_out.0"}
_IN_ATTENTION |= {"norm_q": "norm_q", "norm_k": "norm_k"}
_IN_BLOCKS = (
    *((f"self_attn.{old}", f"attn1.{new}") for old, new in _IN_ATTENTION.items()),
    *((f"cross_attn.{old}", f"attn2.{new}") for old, new in _IN_ATTENTION.items()),
    ("norm3", "norm2"),
    ("ffn.0", "ffn.net.0.proj"),
    ("ffn.2", "ffn.net.2"),
    ("modulation", "scale_shift_table"),
)
_BLOCK = re.compile(r"blocks\.\d+\.")
_EXPERT = re.compile(r"(high|low)[-_ ]?noise|(?<![a-z])(high|low)(?![a-z])")
# Whole words only: "HIGH_Lightning", "LOW_LightX2V" and "HIGH_rank64" do name an expert.
_OTHER_MEANINGS = re.compile(
    r"(high|low)[-_ ](rank(?![-_ ]?\d)|res(olution)?|quality|poly|light(?![-_ ]?x2v)|angle|speed"
    r"|vram)s?(?![a-z])"
)


def to_diffusers(key: str) -> str:
    """A key that already is diffusers' stays as it is."""
    return _translate(key, 0, 1)


def to_original(key: str) -> str:
    return _translate(key, 1, 0)


def spellings(keys: Iterable[str]) -> dict[str, str]:
    """Each of diffusers' keys, by both of its names."""
    return {spelling: key for key in keys for spelling in (key, to_original(key))}


def kinds_of_keys(keys: Iterable[str]) -> str:
    """All of them, but each once for all blocks."""
    return ", ".join(dict.fromkeys(re.sub(r"(?<=blocks[._])\d+", "N", key) for key in keys))


def _translate(key: str, old: int, new: int) -> str:
    block = _BLOCK.match(key)
    prefix = block[0] if block else ""
    for pair in _IN_BLOCKS if block else _OUTSIDE_BLOCKS:
        if f"{key}.".startswith(f"{prefix}{pair[old]}."):
            return prefix + pair[new] + key.removeprefix(prefix + pair[old])
    return key


def full_name(model: str) -> str:
    """A local path from the root and without "..". A Hub id owes nothing to the current folder."""
    path = command_line.path(model)
    return os.path.abspath(path) if path.exists() else model  # noqa: PTH100 (keeps links)


def expert_named_by(path: str) -> str | None:
    """`HIGH` or `LOW`, if the last part of `path` names just one of them."""
    name = PurePath(path).name
    if name == LOW:
        return LOW
    words = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower()
    levels = {a or b for a, b in _EXPERT.findall(_OTHER_MEANINGS.sub("", words))}
    return {"high": HIGH, "low": LOW}[levels.pop()] if len(levels) == 1 else None
