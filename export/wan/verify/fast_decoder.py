"""The tiny decoders in plain PyTorch, on a whole video at once. No library of ours has them."""

from __future__ import annotations

from collections.abc import Mapping

import torch
from torch import Tensor
from torch.nn import functional


def decode_plainly(weights: Mapping[str, Tensor], latents: Tensor) -> Tensor:
    """From [1, C, T, h, w], scaled as the weights expect, to [4T - 3, H, W, 3] in [0, 1]."""

    def conv(x: Tensor, layer: object) -> Tensor:
        weight, bias = weights[f"decoder.{layer}.weight"], weights.get(f"decoder.{layer}.bias")
        return functional.conv2d(x, weight, bias, padding="same")

    x = conv(3 * torch.tanh(latents[0].transpose(0, 1) / 3), 1).relu()  # Frames are the batch.
    for stage in 3, 9, 15:
        for block in range(stage, stage + 3):
            previous = torch.cat([torch.zeros_like(x[:1]), x[:-1]])
            y = conv(torch.cat([x, previous], 1), f"{block}.conv.0").relu()
            x = (x + conv(conv(y, f"{block}.conv.2").relu(), f"{block}.conv.4")).relu()
        x = x.repeat_interleave(2, 2).repeat_interleave(2, 3)
        x = conv(conv(x, f"{stage + 4}.conv").reshape(-1, *x.shape[1:]), stage + 5)
    x = conv(x.relu(), 22)
    x = functional.pixel_shuffle(x, round((x.shape[1] / 3) ** 0.5))
    return x[3:].clamp(0, 1).permute(0, 2, 3, 1)
