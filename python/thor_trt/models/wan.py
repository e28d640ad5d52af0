"""The settings that distilled and sparse Wan checkpoints were trained for."""

from __future__ import annotations

from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Preset:
    """None leaves the checkpoint's own setting."""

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
