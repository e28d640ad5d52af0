"""What the text encoder and the VAE need, counted on the upstream modules."""

from __future__ import annotations

from collections import Counter
from typing import Any

import torch
from torch.utils.flop_counter import FlopCounterMode

from benchmarks.common.floors import Demand, moving
from export.wan.source.config import Config


def text_demand(encoder: Any, tokens: int) -> Demand:
    """For the prompt's own tokens, though both sides pad it, and diffusers to 512."""
    weights = list(encoder.encoder.block.parameters())
    flops = 2 * tokens * sum(weight.numel() for weight in weights)
    return Demand(Counter(bf16=flops)) + moving(*weights)


def vae_demand(config: Config, latent_shape: tuple[int, ...]) -> Demand:
    """Every latent frame after the first costs the same."""
    from diffusers import AutoencoderKLWan

    def flops(frames: int) -> int:
        latents = torch.empty(*latent_shape[:2], frames, *latent_shape[3:], device="meta")
        with FlopCounterMode(display=False) as counter:
            vae.decode(latents)
        return counter.get_total_flops()

    with torch.device("meta"):
        vae = AutoencoderKLWan(**config).requires_grad_(False)
    first = flops(1)
    return Demand(Counter(bf16=first + (latent_shape[2] - 1) * (flops(2) - first)))
