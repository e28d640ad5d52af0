"""Released checkpoints by short name, and the presets that they go with."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path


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
