"""A Wan transformer's config: what we accept, and the tensors that it implies."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping
from typing import Any

from thor_trt.contracts import HEAD_WIDTH, Shape
from thor_trt.errors import Error

Config = dict[str, Any]

CLASS_NAME = "WanTransformer3DModel"
GATE = "to_gate_compress"  # A block's extra layer in the checkpoints that were trained with VSA.

# What diffusers assumes for a key that the file leaves out: T2V-A14B.
_SIZES = {
    "num_attention_heads": 40,
    "in_channels": 16,
    "out_channels": 16,
    "text_dim": 4096,
    "freq_dim": 256,
    "ffn_dim": 13824,
    "num_layers": 40,
    "rope_max_seq_len": 1024,
}
# The same in every Wan2.2 release. Another value is another architecture.
_FIXED = {
    "patch_size": [1, 2, 2],
    "attention_head_dim": HEAD_WIDTH,
    "cross_attn_norm": True,
    "qk_norm": "rms_norm_across_heads",
    "image_dim": None,
    "added_kv_proj_dim": None,
    "pos_embed_seq_len": None,
}
DEFAULTS: Config = {**_SIZES, **_FIXED, "eps": 1e-6}

ORIGINAL_CLASS_NAME = "WanModel"
_ORIGINAL_NAMES = {
    "num_heads": "num_attention_heads",
    "in_dim": "in_channels",
    "out_dim": "out_channels",
}
_ORIGINAL_FIXED = {"text_len": 512, "window_size": [-1, -1], "qk_norm": True}

_MAX_LAYERS = 1024  # Only so that a damaged config fails at once.
_TI2V_CHANNELS = 48
_MAX_HEADS = 64
_MAX_COLUMNS = 24576
SUPPORTED = "Use a checkpoint of Wan2.2 T2V-A14B, I2V-A14B or TI2V-5B, or of Wan2.1 T2V."


def parse_config(stored: Config, where: str) -> Config:
    """Every constructor argument of diffusers' class, from the content of a `config.json`."""
    if stored.get("_class_name", CLASS_NAME) != CLASS_NAME:
        raise Error(f"{where} describes a {stored['_class_name']}, not {CLASS_NAME}. {SUPPORTED}")
    config = DEFAULTS | {key: value for key, value in stored.items() if not key.startswith("_")}
    config.pop("quantization_config", None)  # The tensors themselves say how they are stored.
    if unknown := sorted(config.keys() - DEFAULTS.keys()):
        raise Error(
            f"{where} sets {', '.join(unknown)}, which this release does not know and which may "
            f"change the model. {SUPPORTED}"
        )
    for key, required in _FIXED.items():
        if config[key] != required:
            raise Error(
                f"{where}: {key} is {config[key]!r}; only {required!r} is supported. {SUPPORTED}"
            )
        config[key] = required
    if config["out_channels"] is None:
        config["out_channels"] = config["in_channels"]
    for key in _SIZES:
        if type(config[key]) is not int or config[key] < 1:
            raise Error(f"{where}: {key} is {config[key]!r}; it must be a positive integer.")
    if config["num_layers"] > _MAX_LAYERS:
        raise Error(f"{where}: num_layers is {config['num_layers']}; the limit is {_MAX_LAYERS}.")
    if type(config["eps"]) is not float or not 0 < config["eps"] < 1:
        raise Error(f"{where}: eps is {config['eps']!r}; it must lie between 0 and 1.")
    return config


def from_original(stored: Config, inferred: Config, where: str) -> Config:
    """The original repository's config in diffusers' terms. It leaves out what `inferred` has."""
    rest = {key: value for key, value in stored.items() if key not in ("_class_name", "model_type")}
    for key, usual in _ORIGINAL_FIXED.items():
        if (value := rest.pop(key, usual)) != usual:
            raise Error(f"{where}: {key} is {value!r}; only {usual!r} is supported. {SUPPORTED}")
    width = rest.pop("dim", None)
    renamed = {_ORIGINAL_NAMES.get(key, key): value for key, value in rest.items()}
    config = parse_config(inferred | renamed, where)
    if width not in (None, config["num_attention_heads"] * HEAD_WIDTH):
        raise Error(f"{where}: dim is {width!r}, not {HEAD_WIDTH} for each head. {SUPPORTED}")
    return config


def infer_sizes(shapes: Mapping[str, Shape], where: str) -> Config:
    """The part of a config that the tensors show."""

    def shape(layer: str, rank: int = 2) -> Shape:
        if len(found := shapes.get(f"{layer}.weight", ())) != rank:
            raise Error(f"{where} lacks {layer}.weight of rank {rank}. Download it again.")
        return found

    width, channels, *_ = shape("patch_embedding", 5)
    if width % HEAD_WIDTH:
        raise Error(f"{where} is {width} wide, not a multiple of {HEAD_WIDTH}. {SUPPORTED}")
    blocks = [int(found[1]) for key in shapes if (found := re.match(r"blocks\.(\d{1,9})\.", key))]
    return {
        "num_attention_heads": width // HEAD_WIDTH,
        "in_channels": channels,
        "out_channels": shape("proj_out")[0] // math.prod(DEFAULTS["patch_size"]),
        "text_dim": shape("condition_embedder.text_embedder.linear_1")[1],
        "freq_dim": shape("condition_embedder.time_embedder.linear_1")[1],
        "ffn_dim": shape("blocks.0.ffn.net.0.proj")[0],
        "num_layers": max(blocks) + 1,
    }


def variant_of(config: Config) -> str:
    """The channels tell the releases apart."""
    if config["out_channels"] == _TI2V_CHANNELS:
        return "ti2v"
    return "i2v" if config["in_channels"] > config["out_channels"] else "t2v"


def check_kernel_limits(config: Config, precision: str, where: str) -> None:
    """Refuses now what the plugins would refuse while the engine is built."""
    fix = "Export it with --no-plugins."
    if config["num_attention_heads"] > _MAX_HEADS:
        raise Error(
            f"{where} has {config['num_attention_heads']} heads; the kernels take at most "
            f"{_MAX_HEADS}. {fix}"
        )
    multiples = {"ffn_dim": 64 if precision == "nvfp4" else 16, "text_dim": 16}
    for key, multiple in multiples.items():
        if config[key] % multiple or config[key] > _MAX_COLUMNS:
            raise Error(
                f"{where} has {key} {config[key]}; with --precision {precision} the kernels take "
                f"a multiple of {multiple} up to {_MAX_COLUMNS}. {fix}"
            )
    for key, multiple in {"in_channels": 4, "out_channels": 2}.items():
        if config[key] % multiple:
            raise Error(
                f"{where} has {key} {config[key]}; the kernels take a multiple of {multiple}. {fix}"
            )


def tensor_shapes(config: Config, has_gate: bool = False) -> dict[str, Shape]:
    """The keys and shapes of the checkpoint. Far quicker than importing diffusers to ask it."""
    width, patch = config["num_attention_heads"] * HEAD_WIDTH, config["patch_size"]
    layers: dict[str, Shape] = {
        "patch_embedding": (width, config["in_channels"], *patch),
        "condition_embedder.time_embedder.linear_1": (width, config["freq_dim"]),
        "condition_embedder.time_embedder.linear_2": (width, width),
        "condition_embedder.time_proj": (6 * width, width),
        "condition_embedder.text_embedder.linear_1": (width, config["text_dim"]),
        "condition_embedder.text_embedder.linear_2": (width, width),
        "proj_out": (config["out_channels"] * math.prod(patch), width),
    }
    shapes: dict[str, Shape] = {"scale_shift_table": (1, 2, width)}
    for index in range(config["num_layers"]):
        block = f"blocks.{index}"
        shapes[f"{block}.scale_shift_table"] = (1, 6, width)
        for attention in (f"{block}.attn1", f"{block}.attn2"):
            for projection in ("to_q", "to_k", "to_v", "to_out.0"):
                layers[f"{attention}.{projection}"] = (width, width)
            for norm in ("norm_q", "norm_k"):
                shapes[f"{attention}.{norm}.weight"] = (width,)
        if has_gate:
            layers[f"{block}.{GATE}"] = (width, width)
        layers[f"{block}.norm2"] = (width,)
        layers[f"{block}.ffn.net.0.proj"] = (config["ffn_dim"], width)
        layers[f"{block}.ffn.net.2"] = (width, config["ffn_dim"])
    for layer, shape in layers.items():
        shapes[f"{layer}.weight"], shapes[f"{layer}.bias"] = shape, shape[:1]
    return shapes
