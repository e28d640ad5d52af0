"""A bundle's `manifest.json`: what the folder holds and how it was made. Imports no torch."""

from __future__ import annotations

import json
import os
from pathlib import Path, PurePosixPath
from typing import Any, NotRequired, TypedDict, cast

from thor_trt.errors import Error

MANIFEST_NAME = "manifest.json"
TOKENIZER_NAME = "tokenizer.json"
TEMPLATE_NAME = "chat_template.jinja"  # A language model's.
FORMAT_VERSION = 1

# Wan's parts beside its transformers. Each pair is the graph for a video's first frame, then the
# graph for every later latent frame. docs/export.md gives their inputs and outputs.
TEXT_ENCODER = "text_encoder"
VAE_DECODER = ("vae_decoder_first", "vae_decoder_next")
VAE_ENCODER = ("vae_encoder_first", "vae_encoder_next")  # Only in models that take an image.


class Binding(TypedDict):
    """A weight that an engine may take as an input of the same name."""

    file: str
    offset: int
    bytes: int
    dtype: str
    shape: list[int]


class PartFiles(TypedDict):
    onnx: str
    data: str
    bindings: NotRequired[dict[str, Binding]]


class Manifest(TypedDict):
    """File names are relative to the bundle. The keys of `options` and `config` go by `model`."""

    format_version: int
    model: str
    source: dict[str, Any]
    options: dict[str, Any]
    config: dict[str, Any]
    parts: dict[str, PartFiles]
    files: dict[str, int]  # Sizes in bytes.


class WanPipelineConfig(TypedDict):
    """What `config` adds in a Wan bundle that has the text encoder, the tokenizer and the VAE."""

    variant: str  # "t2v", "i2v" or "ti2v".
    boundary_ratio: float | None  # Below this share of the timesteps, `transformer_2` takes over.
    scheduler: dict[str, Any]  # The checkpoint's scheduler_config.json, as it is.
    latents_mean: list[float]  # For each latent channel.
    latents_std: list[float]
    default_size: list[int]  # Width and height.
    default_frames: int
    fps: int


# A schema is a type, a tuple of types, a dict of schemas for required keys, or a list of schemas,
# one per element.
_COMMON_SCHEMA = {"model": str, "source": dict, "parts": dict, "files": dict}
_MODEL_SCHEMAS: dict[str, Any] = {
    "wan22": {
        "options": {"precision": str, "attention": str, "sparsity": float, "plugins": bool},
        "config": {
            "vae_stride": [int] * 3,
            "patch": [int] * 3,
            "per_frame_timestep": bool,
            "text_tokens": int,
        },
    },
    "qwen3-next": {
        "options": {"precision": str, "dense": str},
        "config": {
            "max_positions": int,
            "stop_tokens": list,
            "sampling": dict,
            "max_new_tokens": int,
        },
        "parts": {"decoder": dict},
    },
}
_WAN_PIPELINE_SCHEMA = {
    "config": {
        "variant": str,
        "boundary_ratio": (float, type(None)),
        "scheduler": dict,
        "latents_mean": list,
        "latents_std": list,
        "default_size": [int] * 2,
        "default_frames": int,
        "fps": int,
    },
    "parts": dict.fromkeys(VAE_DECODER, dict),
    "files": {TOKENIZER_NAME: int},
}
_COPY_AGAIN = "Copy the bundle again, or export it again."


def read_manifest(folder: str | os.PathLike[str]) -> Manifest:
    """The manifest, after checking it and that each file it lists is there at its full size."""
    path = Path(folder) / MANIFEST_NAME
    try:
        manifest = json.loads(path.read_bytes())
        _check_manifest(manifest, path)
    except (FileNotFoundError, NotADirectoryError):
        raise Error(
            f"{folder} is not a bundle: there is no {path}. "
            "Give the folder that `python -m export` wrote."
        ) from None
    except OSError as error:
        raise Error(f"cannot read {path}: {error.strerror}.") from None
    except (ValueError, RecursionError) as error:
        raise Error(f"{path} is damaged: {error}. {_COPY_AGAIN}") from None
    for name, size in manifest["files"].items():
        _check_size(path.parent / name, size)
    return cast(Manifest, manifest)


def wan_pipeline_config(manifest: Manifest) -> WanPipelineConfig:
    """Refuses a bundle of transformers alone."""
    if TEXT_ENCODER not in manifest["parts"]:
        raise Error(
            f"this bundle holds only {' and '.join(manifest['parts'])}, with no text encoder or "
            "VAE. Export it again with --base, such as --base t2v-a14b, to say where they are."
        )
    return cast(WanPipelineConfig, manifest["config"])


def write_manifest(folder: Path, manifest: Manifest) -> None:
    (folder / MANIFEST_NAME).write_text(json.dumps(manifest, indent=2) + "\n")


def stays_inside(name: str) -> bool:
    """Whether a file name taken from a manifest or an index lies within that file's folder."""
    path = PurePosixPath(name)
    return bool(path.parts) and not path.is_absolute() and ".." not in path.parts


def _check_manifest(manifest: Any, path: Path) -> None:
    _check(manifest, {"format_version": int}, "manifest")
    version = manifest["format_version"]
    if version > FORMAT_VERSION:
        raise Error(
            f"{path} has format version {version}, and this release reads up to "
            f"{FORMAT_VERSION}. Upgrade thor-trt, or export the bundle again with this release."
        )
    if version < 1:
        raise ValueError(f"there is no format version {version}")
    _check(manifest, _COMMON_SCHEMA, "manifest")
    if manifest["model"] not in _MODEL_SCHEMAS:
        raise Error(
            f"{path} describes a {manifest['model']!r} model; this release knows "
            f"{', '.join(_MODEL_SCHEMAS)}. Upgrade thor-trt."
        )
    _check(manifest, _MODEL_SCHEMAS[manifest["model"]], "manifest")
    if manifest["model"] == "wan22" and TEXT_ENCODER in manifest["parts"]:
        _check(manifest, _WAN_PIPELINE_SCHEMA, "manifest")
        channels = [float] * len(manifest["config"]["latents_std"])
        statistics = dict.fromkeys(("latents_mean", "latents_std"), channels)
        _check(manifest["config"], statistics, "manifest.config")
    for name, size in manifest["files"].items():
        _check(size, int, f"the size of {name}")
        if not stays_inside(name):
            raise ValueError(f"{name!r} points outside the bundle")
    if not manifest["parts"]:
        raise ValueError("it lists no parts")
    for name, part in manifest["parts"].items():
        _check(part, {"onnx": str, "data": str}, f"manifest.parts.{name}")
        if not stays_inside(name) or not {part["onnx"], part["data"]} <= manifest["files"].keys():
            raise ValueError(f"part {name!r} is not among the bundle's files")


def _check(value: Any, schema: Any, where: str) -> None:
    if isinstance(schema, dict):
        _check(value, dict, where)
        for key, inner in schema.items():
            if key not in value:
                raise ValueError(f"{where} has no {key!r}")
            _check(value[key], inner, f"{where}.{key}")
    elif isinstance(schema, list):
        _check(value, list, where)
        if len(value) != len(schema):
            raise ValueError(f"{where} must have {len(schema)} elements")
        for element, inner in zip(value, schema, strict=True):
            _check(element, inner, f"an element of {where}")
    else:
        types = schema if isinstance(schema, tuple) else (schema,)
        if type(value) not in types and not (type(value) is int and float in types):
            raise ValueError(f"{where} must be of type {types[0].__name__}")


def _check_size(path: Path, expected: int) -> None:
    try:
        size = path.stat().st_size
    except (OSError, ValueError):
        raise Error(f"{path} is missing from the bundle. {_COPY_AGAIN}") from None
    if size != expected:
        raise Error(
            f"{path} is truncated or damaged: it has {size} bytes, and the manifest says "
            f"{expected}. {_COPY_AGAIN}"
        )
