"""The two pipelines of `wan_video`, with random weights that are made on the device."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from benchmarks.wan.wan_sizes import TEXT_TOKENS, UMT5_XXL
from export.surgery.plan import Copied, Plan
from export.wan.source import miniature
from export.wan.source.base_configs import parse_text_config, parse_vae_config
from export.wan.source.config import DEFAULTS, Config
from export.wan.text_graph import text_encoder_graph
from export.wan.vae.graph import vae_graphs
from thor_trt.bundle.manifest import FORMAT_VERSION, TOKENIZER_NAME, Manifest
from thor_trt.models.wan import EXPERTS, FAST_DECODER, PRESETS, TEXT_ENCODER
from thor_trt.runtime.eager.backend import TorchBackend
from thor_trt.runtime.eager.standard_ops import TORCH_TYPES

PRESET = "4step-sparse-t2v"
_BOUNDARY = 0.875


@dataclass(frozen=True)
class Sizes:
    transformer: Config
    text_encoder: Config
    vae: Config
    width: int
    height: int
    frames: int

    @property
    def vae_stride(self) -> list[int]:
        return [self.vae["scale_factor_temporal"], *[self.vae["scale_factor_spatial"]] * 2]

    def latent_shape(self, frames: int) -> tuple[int, ...]:
        in_time, zoom, _ = self.vae_stride
        return 1, self.vae["z_dim"], frames // in_time + 1, self.height // zoom, self.width // zoom


_SMALL = miniature.base()
_STATISTICS = {key: _SMALL.vae.config[key] for key in ("latents_mean", "latents_std")}
FULL = Sizes(
    DEFAULTS,
    parse_text_config(UMT5_XXL, "UMT5"),
    parse_vae_config(_STATISTICS, "VAE"),
    832,
    480,
    81,
)
TINY = Sizes(
    miniature.VARIANTS["t2v"].config(), _SMALL.text_encoder.config, _SMALL.vae.config, 96, 64, 9
)


def shared_models(sizes: Sizes, device: str) -> tuple[Any, Any]:
    """transformers' text encoder and diffusers' VAE, whose weights both sides use."""
    from transformers import UMT5Config, UMT5EncoderModel

    text = _randomised(lambda: UMT5EncoderModel(UMT5Config(**sizes.text_encoder)), device)
    text.encoder.embed_tokens.weight = text.shared.weight
    return text, diffusers_vae(sizes, device)


def diffusers_vae(sizes: Sizes, device: str) -> Any:
    from diffusers import AutoencoderKLWan

    return _randomised(lambda: AutoencoderKLWan(**sizes.vae), device)


def add_shared_parts(backend: TorchBackend, sizes: Sizes, text: Any, vae: Any) -> list[str]:
    graphs = vae_graphs(sizes.vae, plugins=True, with_encoder=False)
    graphs[TEXT_ENCODER] = text_encoder_graph(sizes.text_encoder, plugins=True)
    for part, graph in graphs.items():
        plan = graph.plan()
        stored = (text if part == TEXT_ENCODER else vae).state_dict()
        backend.add(part, plan.model, weights_from(stored, plan))
    return list(graphs)


def manifest_for(sizes: Sizes, parts: list[str], folder: Path) -> Manifest:
    """Of all a bundle's files, only the tokenizer is written."""
    (folder / TOKENIZER_NAME).write_bytes(_SMALL.tokenizer)
    preset = PRESETS[PRESET]
    return {
        "format_version": FORMAT_VERSION,
        "model": "wan22",
        "source": {},
        "options": {"attention": "fp8", "sparsity": preset.sparsity, "plugins": True},
        "config": {
            **{key: sizes.vae[key] for key in _STATISTICS},
            "variant": "t2v",
            "vae_stride": sizes.vae_stride,
            "patch": list(sizes.transformer["patch_size"]),
            "text_tokens": TEXT_TOKENS,
            "boundary_ratio": _BOUNDARY,
            "scheduler": _SMALL.scheduler,
            "preset": asdict(preset),
            "default_size": [sizes.width, sizes.height],
            "default_frames": sizes.frames,
            "fps": 16,
        },
        "parts": {part: {"onnx": "", "data": ""} for part in (*EXPERTS, FAST_DECODER, *parts)},
        "files": {},
    }


def diffusers_pipeline(text: Any, vae: Any, folder: Path) -> Any:
    """With the preset's schedule, and as yet with no transformer."""
    from diffusers import FlowMatchEulerDiscreteScheduler, WanPipeline
    from transformers import PreTrainedTokenizerFast

    tokenizer = PreTrainedTokenizerFast(
        tokenizer_file=str(folder / TOKENIZER_NAME), pad_token="<pad>"
    )
    scheduler = FlowMatchEulerDiscreteScheduler(shift=PRESETS[PRESET].shift)
    levels = [1, 0.75, 0.5, 0.25]
    scheduler.set_timesteps = functools.partial(scheduler.set_timesteps, sigmas=levels)
    pipeline = WanPipeline(tokenizer, text, vae, scheduler, boundary_ratio=_BOUNDARY)
    pipeline.set_progress_bar_config(disable=True)
    return pipeline


def diffusers_transformer(sizes: Sizes, device: str) -> Any:
    from diffusers import WanTransformer3DModel

    return _randomised(lambda: WanTransformer3DModel(**sizes.transformer), device)


def _randomised(build: Callable[[], nn.Module], device: str) -> Any:
    from accelerate import init_empty_weights

    with init_empty_weights(include_buffers=False):
        model = build()
    tensors = {key: draw(key, x.shape, device) for key, x in model.state_dict().items()}
    model.load_state_dict(tensors, assign=True)
    return model.to(device).eval()


def draw(key: str, shape: tuple[int, ...], device: str) -> Tensor:
    """Each layer keeps its input's variance, so that the results can be compared."""
    values = torch.randn(shape, device=device, dtype=torch.bfloat16)
    if key.endswith(("bias", "scale_shift_table")):
        return values.mul_(0.1)
    if len(shape) == 1 or key.endswith("gamma"):
        return values.mul_(0.1).add_(1)
    if key.endswith(("shared.weight", "embed_tokens.weight")):
        return values
    gain = 0.125 if key.endswith("SelfAttention.q.weight") else 1  # T5 does not scale its scores.
    return values.mul_(gain / math.sqrt(math.prod(shape[1:])))


def weights_from(stored: Mapping[str, Tensor], plan: Plan) -> dict[str, Tensor]:
    weights = {}
    initializers = {tensor.name: tensor for tensor in plan.model.graph.initializer}
    for recipe in plan.recipes:
        assert isinstance(recipe, Copied)
        tensor = initializers[recipe.initializer]
        joined = torch.cat([stored[key] for key in recipe.keys])
        joined = recipe.arrange(joined.float()) if recipe.arrange else joined
        weights[tensor.name] = joined.reshape(tuple(tensor.dims)).to(TORCH_TYPES[tensor.data_type])
    return weights
