"""Released checkpoints by short name, and the settings that some of them were trained for."""

from __future__ import annotations

import re
from collections.abc import Iterable
from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Preset:
    """Export applies the attention's fields. None leaves a sampler's setting as it is."""

    sampler: str | None = None  # "euler", or "dmd": predict the clean video, then add new noise.
    steps: int | None = None
    shift: float | None = None
    guidance: float | None = None
    high_noise_steps: int | None = None  # The expert goes by the step's index.
    timesteps: tuple[int, ...] | None = None
    sparsity: float = 0.0
    vsa: bool = False  # The sparsity is of VSA's tiles, not of blocks of consecutive tokens.


_FOUR_STEPS = Preset("euler", steps=4, shift=5.0, guidance=1.0, high_noise_steps=2)
_FASTWAN = Preset("dmd", steps=3, shift=8.0, guidance=1.0, timesteps=(1000, 757, 522))
PRESETS = {
    "4step": _FOUR_STEPS,
    "4step-sparse-t2v": replace(_FOUR_STEPS, sparsity=0.9),
    "4step-sparse-i2v": replace(_FOUR_STEPS, shift=7.0, sparsity=0.9),
    "fastwan": _FASTWAN,
    "fastwan-1.3b": replace(_FASTWAN, sparsity=0.8, vsa=True),
    "fastwan-14b": replace(_FASTWAN, sparsity=0.9, vsa=True),
    "vsa-14b": Preset(sparsity=0.9, vsa=True),
}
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


def preset_named_by(paths: Iterable[str]) -> str | None:
    """A release's name is at most three from the end, as in the Hugging Face cache."""
    for path in paths:
        tail = "/".join(path.lower().rstrip("/").split("/")[-3:])
        for pattern, preset in _PRESET_OF_NAME.items():
            if re.search(pattern, tail):
                return preset
    return None
