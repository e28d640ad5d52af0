"""A bundle's parts, with the methods that ComfyUI's stock nodes call. It imports no ComfyUI."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NoReturn, TypeVar

import numpy as np
import torch
from torch import Tensor

from thor_trt import Error, Lora
from thor_trt.adapters.lora_file import LoraFile
from thor_trt.contracts.linear import LORA_RANK
from thor_trt.models.wan import MODEL, VAE_ENCODER, wan_pipeline_config
from thor_trt.runtime.backend import Graph
from thor_trt.runtime.loading import open_backend
from thor_trt.video import text_encoder, vae
from thor_trt.video.canvas import decoder_parts
from thor_trt.video.lora import keys_for
from thor_trt.video.prompts import clean_prompt
from thor_trt.video.transformer import WanTransformer

NO_LORA = "ComfyUI cannot patch a bundle's weights. For a LoRA, use Load LoRA (thor-trt)."
LORAS = "thor_trt_loras"  # In a model's `transformer_options`.

# Inputs that ComfyUI's own Wan2.2 takes and makes no use of. Any other would change its result.
_IDLE_INPUTS = ("clip_fea", "reference_latent", "denoise_mask")
_CHANGING_OPTIONS = ("patches", "patches_replace", "rope_options", "optimized_attention_override")

_MOST_BLOCKS = 40  # Of any Wan.

Phrases = list[tuple[str, float]]  # A prompt's pieces, each with its weight.

_Item = TypeVar("_Item")


class OpenBundle:
    """`check_interrupt` raises once the user has cancelled."""

    def __init__(self, folder: Path, backend: str, check_interrupt: Callable[[], None]) -> None:
        self.folder, self.check_interrupt = folder, check_interrupt
        self.manifest, self.backend = open_backend(folder, backend, MODEL)
        self.config = wan_pipeline_config(self.manifest)
        self.backend.close_with(self)
        self.lora_bytes: dict[str, int] = {}  # An open expert keeps the most that it has needed.

    def interruptible(self, items: Iterator[_Item]) -> Iterator[_Item]:
        for item in items:
            self.check_interrupt()
            yield item


@dataclass(frozen=True)
class Parts:
    """Those that ComfyUI loads and unloads as one model."""

    bundle: OpenBundle
    names: Sequence[str]

    def size_bytes(self, lora_bytes: int = 0) -> int:
        """As they are, or once they have made room for LoRAs of `lora_bytes`."""
        manifest, held = self.bundle.manifest, self.bundle.lora_bytes
        weights = sum(manifest["files"][manifest["parts"][name]["data"]] for name in self.names)
        return weights + max([lora_bytes, *(held.get(name, 0) for name in self.names)])

    def open(self) -> None:
        for name in self.names:
            self.bundle.backend.open(name)

    def close(self) -> None:
        for name in self.names:
            self.bundle.backend.close(name)
            self.bundle.lora_bytes.pop(name, None)


@dataclass(frozen=True)
class Loras:
    """Those of one expert, with about the memory that they take in it."""

    files: tuple[Lora, ...] = ()
    size_bytes: int = 0

    @staticmethod
    def of(transformer_options: Mapping[str, Any]) -> Loras:
        return transformer_options.get(LORAS) or Loras()

    def adding(self, lora: Lora, part: str) -> Loras:
        shapes = keys_for(part, LoraFile(lora.path).shapes).values() if lora.strength else ()
        sides = [sorted((x[0], math.prod(x[1:]))) for x in shapes if len(x) > 1]
        step = LORA_RANK.step
        values = sum(math.ceil(rank / step) * step * width for rank, width in sides)
        return Loras((*self.files, lora), self.size_bytes + values * Expert.dtype.itemsize)


def _empty_block() -> torch.nn.Module:
    """ComfyUI's bypass loader skips a LoRA's layers that it cannot find. These get it refused."""

    def layer() -> torch.nn.Module:
        module = torch.nn.Module()
        module.register_buffer("weight", torch.empty(0, 0))
        return module

    def attention() -> torch.nn.Module:
        return torch.nn.ModuleDict({name: layer() for name in "qkvo"})

    ffn = torch.nn.Sequential(layer(), torch.nn.Identity(), layer())
    return torch.nn.ModuleDict({"self_attn": attention(), "cross_attn": attention(), "ffn": ffn})


class Expert(torch.nn.Module):
    """Takes the place of ComfyUI's Wan network."""

    dtype = torch.bfloat16

    def __init__(self, bundle: OpenBundle, name: str) -> None:
        super().__init__()
        self._bundle, self.part = bundle, name
        self._opened: tuple[Graph, WanTransformer] | None = None
        channels = len(bundle.config["latents_mean"])
        if bundle.config["variant"] == "i2v":
            channels = 2 * channels + bundle.config["vae_stride"][0]
        # From this shape ComfyUI learns whether to append an image's channels.
        self.patch_embedding = SimpleNamespace(weight=torch.empty(0, channels))
        self.blocks = torch.nn.ModuleList(_empty_block() for _ in range(_MOST_BLOCKS))

    def forward(
        self,
        x: Tensor,
        timestep: Tensor,
        context: Tensor,
        transformer_options: Mapping[str, Any],
        **others: Any,
    ) -> Tensor:
        inside = {name: x is not None for name, x in others.items() if name not in _IDLE_INPUTS}
        inside |= {x: bool(transformer_options.get(x)) for x in _CHANGING_OPTIONS}
        inside["a wrapper"] = bool(transformer_options.get("wrappers", {}).get("diffusion_model"))
        if asked := [name for name, is_asked in inside.items() if is_asked]:
            raise Error(
                f"a node changes the inside of the model ({asked[0]}), which is fixed in a "
                "bundle. Remove that node."
            )
        bundle = self._bundle
        bundle.check_interrupt()
        graph = bundle.backend.open(self.part)
        if not self._opened or self._opened[0] is not graph:  # ComfyUI may have unloaded it.
            self._opened = graph, WanTransformer(graph, bundle.manifest, self.part)
        transformer, loras = self._opened[1], Loras.of(transformer_options)
        transformer.set_loras(loras.files)
        bundle.lora_bytes[self.part] = max(loras.size_bytes, bundle.lora_bytes.get(self.part, 0))
        # ComfyUI's Wan takes any size: it wraps the latents around to fill the last patches.
        (height, width), (_, tall, wide) = x.shape[3:], bundle.manifest["config"]["patch"]
        x = torch.nn.functional.pad(x, (0, -width % wide, 0, -height % tall, 0, 0), "circular")
        return transformer.as_module()(x, timestep, context).sample[..., :height, :width]


class TextEncoder:
    """A CLIP, in ComfyUI's terms. `load` has ComfyUI make room for it.

    `split` reads emphasis, as in "(snow:1.2)".
    """

    def __init__(
        self, bundle: OpenBundle, load: Callable[[], None], split: Callable[[str], Phrases]
    ) -> None:
        self._encode = text_encoder.TextEncoder(bundle.backend, bundle.manifest, bundle.folder)
        self._bundle, self._load, self._split = bundle, load, split

    def tokenize(self, text: str) -> Phrases:
        phrases = ((clean_prompt(phrase), weight) for phrase, weight in self._split(text))
        return [(phrase, weight) for phrase, weight in phrases if phrase]

    def encode_from_tokens_scheduled(self, tokens: Phrases) -> list[list[Any]]:
        self._load()
        text = " ".join(phrase for phrase, _ in tokens)
        states = self._encode(text)
        if any(weight != 1 for _, weight in tokens):  # It scales the distance from no prompt.
            by_character = np.repeat([x for _, x in tokens], [len(x) + 1 for x, _ in tokens])
            weights = by_character[self._encode.token_ends(text), None]
            rows, empty = (x[0, : len(weights)] for x in (states, self._encode("")))
            rows += (weights - 1) * (rows - empty)
        return [[torch.from_numpy(states), {"pooled_output": None}]]

    @property
    def cond_stage_model(self) -> NoReturn:
        """The stock LoRA loader asks for this first."""
        raise Error(NO_LORA)


class Vae:
    """ComfyUI's latents are not normalised, and its pictures are floats from 0 to 1."""

    def __init__(self, bundle: OpenBundle, decoder: str, load: Callable[[], None]) -> None:
        self._bundle, self._decoder, self._load = bundle, decoder, load
        self._vae = vae.Vae(bundle.backend, bundle.manifest)
        self._in_time, self._zoom, _ = bundle.config["vae_stride"]
        self._mean = torch.tensor(bundle.config["latents_mean"]).view(-1, 1, 1, 1)
        self._std = torch.tensor(bundle.config["latents_std"]).view(-1, 1, 1, 1)
        self.latent_channels = len(self._mean)

    def decode(self, samples: Tensor) -> Tensor:
        """[B, C, T, h, w] to [B, F, H, W, 3]."""
        decoder_parts(self._bundle.manifest, self._decoder)
        if samples.ndim != 5 or samples.shape[1] != self.latent_channels:
            raise Error(
                f"these latents are {list(samples.shape)}, and this VAE takes a video's, with "
                f"{self.latent_channels} channels. Use the VAE of the model that made them."
            )
        self._load()
        videos = []
        for latents in ((samples.float().cpu() - self._mean) / self._std).split(1):
            chunks = self._vae.decode(latents.numpy(), self._decoder)
            videos.append(np.concatenate(list(self._bundle.interruptible(chunks))))
        return torch.from_numpy(np.stack(videos)) / 255

    def decode_tiled(self, samples: Tensor, **_: object) -> Tensor:
        """Tiles would only add seams: it already works on one latent frame at a time."""
        return self.decode(samples)

    def encode(self, pixels: Tensor) -> Tensor:
        """[F, H, W, 3] to [1, C, T, h, w]. Spare frames and edges are cut off."""
        if VAE_ENCODER[0] not in self._bundle.manifest["parts"]:
            raise Error("a text-to-video bundle has no VAE encoder. Use an image-to-video one.")
        self._load()
        pixels = pixels[: len(pixels) - (len(pixels) - 1) % self._in_time, ..., :3]
        for axis in 1, 2:
            spare = pixels.shape[axis] % self._zoom
            pixels = pixels.narrow(axis, spare // 2, pixels.shape[axis] - spare)
        frames = ((2 * frame.float() - 1).cpu().numpy() for frame in pixels)
        latents = self._vae.encode(self._bundle.interruptible(frames))
        return torch.from_numpy(latents) * self._std + self._mean

    def encode_tiled(self, pixels: Tensor, **_: object) -> Tensor:
        return self.encode(pixels)

    def spacial_compression_encode(self) -> int:
        return self._zoom

    spacial_compression_decode = spacial_compression_encode

    def temporal_compression_decode(self) -> int:
        return self._in_time
