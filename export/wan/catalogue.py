"""Released checkpoints by short name, and the presets that they go with."""

from __future__ import annotations

import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from export.wan.names import full_name

_PRESET_OF_NAME = {
    r"t2v-a14b_nvfp4_sparse": "4step-sparse-t2v",
    r"i2v-a14b_nvfp4_sparse": "4step-sparse-i2v",
    r"fastwan2\.1-t2v-1\.3b": "fastwan-1.3b",
    r"fastwan2\.1-t2v-14b": "fastwan-14b",
    r"fastwan2\.2-ti2v-5b": "fastwan",
    r"wan2\.1-vsa-t2v-14b": "vsa-14b",
    r"lightx2v_4step|a14b-4steps-lora": "4step",
}


@dataclass(frozen=True)
class Release:
    repositories: tuple[str, ...]  # A renamed one may keep some files only under its old name.
    files: tuple[str, ...] = ()  # High noise, then low. None: the repository's own layout.
    base: str | None = None
    preset: str | None = None


def _four_step(task: str) -> Release:
    files = (f"Wan2.2-{task}-A14B_NVFP4_Sparse_{level}.safetensors" for level in ("high", "low"))
    return Release(
        ("lightx2v/LightWan2.2-A14B", "lightx2v/Wan2.2-NVFP4-Sparse"),
        tuple(files),
        base=f"{task.lower()}-a14b",
        preset=f"4step-sparse-{task.lower()}",
    )


RELEASES = {
    "t2v-a14b": Release(("Wan-AI/Wan2.2-T2V-A14B-Diffusers",)),
    "i2v-a14b": Release(("Wan-AI/Wan2.2-I2V-A14B-Diffusers",)),
    "ti2v-5b": Release(("Wan-AI/Wan2.2-TI2V-5B-Diffusers",)),
    "t2v-a14b-4step": _four_step("T2V"),
    "i2v-a14b-4step": _four_step("I2V"),
    "fastwan-1.3b": Release(("FastVideo/FastWan2.1-T2V-1.3B-Diffusers",), preset="fastwan-1.3b"),
    "fastwan-14b": Release(("FastVideo/FastWan2.1-T2V-14B-480P-Diffusers",), preset="fastwan-14b"),
    "fastwan-5b": Release(("FastVideo/FastWan2.2-TI2V-5B-FullAttn-Diffusers",), preset="fastwan"),
}


def release_named(name: str) -> Release | None:
    """A file or folder of the same name wins."""
    release = RELEASES.get(name.lower())
    return None if release and Path(name).exists() else release


def preset_named_by(models: Iterable[str]) -> str | None:
    """A release's name is at most three from the end, as in the Hugging Face cache."""
    for path in map(full_name, models):
        tail = "/".join(path.lower().rstrip("/").split("/")[-3:])
        for pattern, preset in _PRESET_OF_NAME.items():
            if re.search(pattern, tail):
                return preset
    return None
