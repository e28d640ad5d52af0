"""Compare a bundle's text encoder with transformers, and its VAE with diffusers.

Both run through the runtime's own classes, so the tokenizer and the caches count too.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from tokenizers import Tokenizer
from torch import Tensor

from export.verify.finding import BF16_MULTIPLE, Finding, library_device, relative_error
from export.verify.streaming import stream_weights
from export.wan.source.base import Base
from export.wan.source.part import Part
from export.wan.text_graph import EMBEDDING
from export.wan.vae.fast_source import FastDecoder
from export.wan.verify.fast_decoder import decode_plainly
from thor_trt.bundle.manifest import Manifest
from thor_trt.errors import Error
from thor_trt.models.wan import FAST_DECODER, TEXT_ENCODER, VAE_DECODER, VAE_ENCODER
from thor_trt.runtime.backend import Backend
from thor_trt.video.text_encoder import TextEncoder
from thor_trt.video.vae import Vae

# Long enough for keys at the greatest distance that has a bucket of its own.
_PROMPT = " ".join(f"A red fox runs past {count} birches, then rests." for count in range(6))
_LATENT_FRAMES = 3  # The third is the first whose past is all real.

Findings = Iterator[tuple[str, Finding]]


def check_same_base(manifest: Manifest, base: Base | None) -> Base:
    fix = "Give --model and --base as export had them."
    if base is None:
        raise Error(f"the bundle has a text encoder and a VAE, and the checkpoint has none. {fix}")
    ours = len(manifest["config"]["latents_mean"]), *manifest["config"]["vae_stride"]
    if ours != (base.vae.config["z_dim"], *base.vae_stride):
        raise Error(f"the bundle's VAE has other latents than the checkpoint's. {fix}")
    return base


def findings(
    backend: Backend,
    manifest: Manifest,
    folder: Path,
    base: Base,
    fast: FastDecoder | None,
    picture: Sequence[int],
) -> Findings:
    """`picture` is the latents' rows and columns. One model is in memory at a time."""
    device = library_device(backend.name)
    ours = TextEncoder(backend, manifest, folder)(_PROMPT)
    backend.close(TEXT_ENCODER)
    length = manifest["config"]["text_tokens"]
    yield (
        TEXT_ENCODER,
        _judge(ours, lambda dtype: encode_text(base, _PROMPT, length, dtype, device)),
    )

    vae, generator = Vae(backend, manifest), torch.Generator().manual_seed(0)
    latents = torch.randn(
        1, base.vae.config["z_dim"], _LATENT_FRAMES, *picture, generator=generator
    )
    ours = np.concatenate(list(vae.decode(latents.numpy()))) / 127.5 - 1
    for part in VAE_DECODER:
        backend.close(part)
    yield "vae_decoder", _judge(ours, lambda dtype: decode(base.vae, latents, dtype, device))
    if fast:
        ours = np.concatenate(list(vae.decode(latents.numpy(), "fast"))) / 127.5 - 1
        backend.close(FAST_DECODER)
        plain = functools.partial(decode_fast, fast, base.vae, latents, device=device)
        yield FAST_DECODER, _judge(ours, plain)
    if VAE_ENCODER[0] in manifest["parts"]:
        frames = 2 * torch.rand(ours.shape, generator=generator) - 1
        ours = vae.encode(frames.numpy())
        yield "vae_encoder", _judge(ours, lambda dtype: encode(base.vae, frames, dtype, device))


def _judge(ours: np.ndarray, upstream: Callable[[torch.dtype], Tensor]) -> Finding:
    exact = upstream(torch.float32)
    yardstick = relative_error(upstream(torch.bfloat16), exact)
    rule = f"{BF16_MULTIPLE} times the library's {yardstick:.3g} in bf16"
    return Finding(relative_error(torch.from_numpy(ours), exact), BF16_MULTIPLE * yardstick, rule)


@torch.no_grad()
def encode_text(base: Base, prompt: str, length: int, dtype: torch.dtype, device: str) -> Tensor:
    """Without padding, which is added afterwards as zeros."""
    from transformers import UMT5Config, UMT5EncoderModel

    tokenizer, part = Tokenizer.from_str(base.tokenizer.decode()), base.text_encoder
    tokenizer.no_padding()
    tokenizer.enable_truncation(length)
    ids = tokenizer.encode(prompt).ids
    rows = torch.cat([part.weights.tensor(EMBEDDING, slice(id_, id_ + 1)) for id_ in ids])
    with torch.device("meta"):
        model = UMT5EncoderModel(UMT5Config(**part.config)).to(dtype).eval()
    stream_weights(model, lambda key, _: part.tensor(key).to(device, dtype))
    states = model(inputs_embeds=rows[None].to(device, dtype)).last_hidden_state
    return torch.nn.functional.pad(states.float().cpu(), (0, 0, 0, length - len(ids)))


@torch.no_grad()
def decode(vae: Part, latents: Tensor, dtype: torch.dtype, device: str) -> Tensor:
    """[frames, H, W, 3], rounded to the levels of a byte as ours are."""
    mean, std = _statistics(vae)
    video = _autoencoder(vae, dtype, device).decode((latents * std + mean).to(device, dtype)).sample
    return ((video[0].float().cpu().permute(1, 2, 3, 0) + 1) * 127.5).round() / 127.5 - 1


def decode_fast(
    fast: FastDecoder, vae: Part, latents: Tensor, dtype: torch.dtype, device: str
) -> Tensor:
    if not fast.normalised:
        mean, std = _statistics(vae)
        latents = latents * std + mean
    weights = {key: fast.weights.tensor(key).to(device, dtype) for key in fast.weights.shapes}
    video = decode_plainly(weights, latents.to(device, dtype))
    return (video.float().cpu() * 255).round() / 127.5 - 1


@torch.no_grad()
def encode(vae: Part, frames: Tensor, dtype: torch.dtype, device: str) -> Tensor:
    mean, std = _statistics(vae)
    video = frames.permute(3, 0, 1, 2)[None].to(device, dtype)
    latents = _autoencoder(vae, dtype, device).encode(video).latent_dist.mode()
    return (latents.float().cpu() - mean) / std


def _autoencoder(vae: Part, dtype: torch.dtype, device: str) -> Any:
    from diffusers import AutoencoderKLWan

    with torch.device("meta"):
        model = AutoencoderKLWan(**vae.config)
    tensors = {key: vae.tensor(key).to(device, dtype) for key in vae.weights.shapes}
    model.load_state_dict(tensors, assign=True)
    return model.eval()


def _statistics(vae: Part) -> Iterator[Tensor]:
    for key in ("latents_mean", "latents_std"):
        yield torch.tensor(vae.config[key]).view(1, -1, 1, 1, 1)
