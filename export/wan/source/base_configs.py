"""The configs of Wan's text encoder and VAE: what we accept. Other keys change neither model."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from typing import Any

from export.checkpoints.config_values import check_fixed, count, positive
from export.wan.source.config import Config
from thor_trt.errors import Error

VAE_CLASS = "AutoencoderKLWan"

# What transformers and diffusers assume for a key that the file leaves out.
_TEXT_SIZES = {
    "vocab_size": 250112,
    "d_model": 512,
    "d_kv": 64,
    "d_ff": 1024,
    "num_layers": 8,
    "num_heads": 6,
    "relative_attention_num_buckets": 32,
    "relative_attention_max_distance": 128,
}
_VAE_SIZES = {"base_dim": 96, "z_dim": 16, "num_res_blocks": 2}
# The same in every release.
_TEXT_FIXED = {"model_type": "umt5", "feed_forward_proj": "gated-gelu", "is_decoder": False}
_TEXT_IMPLIED = {"dense_act_fn": "gelu_new", "is_gated_act": True}  # By feed_forward_proj.
_VAE_FIXED = {
    "_class_name": VAE_CLASS,
    "attn_scales": [],
    "dim_mult": [1, 2, 4, 4],
    "temperal_downsample": [False, True, True],
    "scale_factor_temporal": 4,
}
_LEVELS_ZOOM = 8
_MAX_LAYERS = 256
_FIX = "Use the config that came with Wan's weights."


def parse_text_config(stored: Mapping[str, Any], where: str) -> Config:
    """Arguments for transformers' `UMT5Config`."""
    config = _known(stored, _TEXT_SIZES | {"layer_norm_epsilon": 1e-6}, _TEXT_FIXED, where)
    check_fixed(stored, _TEXT_IMPLIED, where, _FIX)
    _check_sizes(config, _TEXT_SIZES, where)
    positive(config, "layer_norm_epsilon", where)
    near = config["relative_attention_num_buckets"] // 4
    if not 0 < near < config["relative_attention_max_distance"]:
        raise Error(f"{where}: relative_attention_num_buckets does not suit its distance. {_FIX}")
    del config["model_type"]
    return config


def parse_vae_config(stored: Mapping[str, Any], where: str) -> Config:
    """Arguments for diffusers' `AutoencoderKLWan`."""
    free = dict.fromkeys(("decoder_base_dim", "patch_size", "latents_mean", "latents_std"))
    config = _known(stored, _VAE_SIZES | free | {"is_residual": False}, _VAE_FIXED, where)
    config["decoder_base_dim"] = config["decoder_base_dim"] or config["base_dim"]
    patch = config["patch_size"] = config["patch_size"] or 1
    _check_sizes(config, [*_VAE_SIZES, "decoder_base_dim", "patch_size"], where)
    implied = {
        "in_channels": (3, 3 * patch**2),
        "out_channels": (3, 3 * patch**2),
        "scale_factor_spatial": (_LEVELS_ZOOM, _LEVELS_ZOOM * patch),
    }
    for key, (default, value) in implied.items():
        if (given := stored.get(key, default)) != value:
            raise Error(f"{where}: {key} is {given!r}, but patch_size implies {value}. {_FIX}")
        config[key] = value
    for key, least in {"latents_mean": -math.inf, "latents_std": 0}.items():
        values, channels = config[key], config["z_dim"]
        numbers = isinstance(values, list) and all(type(x) in (int, float) for x in values)
        if not numbers or len(values) != channels or not all(least < x < math.inf for x in values):
            kind = "positive" if least == 0 else "finite"
            raise Error(f"{where}: {key} must list {channels} {kind} numbers. {_FIX}")
    del config["_class_name"]
    return config


def _known(
    stored: Mapping[str, Any], defaults: Mapping[str, Any], fixed: Mapping[str, Any], where: str
) -> Config:
    check_fixed(stored, fixed, where, _FIX)
    return {key: stored.get(key, default) for key, default in defaults.items()} | dict(fixed)


def _check_sizes(config: Config, keys: Iterable[str], where: str) -> None:
    for key in keys:
        count(config, key, where)
        if key in ("num_layers", "num_res_blocks", "num_heads"):
            count(config, key, where, _MAX_LAYERS)
