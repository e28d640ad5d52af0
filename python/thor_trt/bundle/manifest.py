"""A bundle's `manifest.json`: what the folder holds and how it was made. Imports no torch."""

from __future__ import annotations

import json
import os
import re
from pathlib import Path, PurePosixPath
from typing import Any, NotRequired, TypedDict, cast

from thor_trt.errors import Error
from thor_trt.limits import MAX_RECORD_BYTES, read_limited
from thor_trt.schema import Between, Each, Maybe, check, parse

MANIFEST_NAME = "manifest.json"
TOKENIZER_NAME = "tokenizer.json"
TEMPLATE_NAME = "chat_template.jinja"  # A language model's.
FORMAT_VERSION = 1

# Wan's parts beside its transformers. Each pair is the graph for a video's first frame, then the
# graph for every later latent frame. docs/reference/bundle.md gives their inputs and outputs.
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
    checksums: NotRequired[dict[str, str]]  # Of the same files. Release 0.1.0 wrote none.
    checkpoint: NotRequired[str | None]  # A digest of where a local checkpoint was.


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


_BYTES, _SIZE, _SHARE = range(2**63), range(1, 2**16 + 1), Between(0, 1)
_COMMON_SCHEMA = {
    "model": str,
    "source": dict,
    "parts": Each(dict, {"onnx": str, "data": str}),
    "files": Each(dict, _BYTES),
    "checksums": Maybe(Each(dict, str)),
}
_PRESET_SCHEMA = {
    **dict.fromkeys(("steps", "high_noise_steps"), Maybe(range(1001))),
    **dict.fromkeys(("shift", "guidance"), Maybe(Between(0, 1000))),
    "sampler": Maybe(str),
    "timesteps": Maybe(Each(list, Between(0, 1000))),
    "sparsity": Maybe(_SHARE),
}
_MODEL_SCHEMAS: dict[str, Any] = {
    "wan22": {
        "options": {"precision": str, "attention": str, "sparsity": _SHARE, "plugins": bool},
        "config": {
            "vae_stride": [_SIZE] * 3,
            "patch": [_SIZE] * 3,
            "per_frame_timestep": bool,
            "text_tokens": _SIZE,
            "preset": Maybe(_PRESET_SCHEMA),
        },
    },
    "qwen3-next": {
        "options": {"precision": str, "dense": str},
        "config": {
            "max_positions": range(1, 2**31),
            "stop_tokens": Each(list, int),
            "sampling": dict,
            "max_new_tokens": int,
        },
        "parts": {"decoder": dict},
    },
}
_VIDEO_DEFAULTS_SCHEMA = {"default_size": [_SIZE] * 2, "default_frames": _SIZE, "fps": _SIZE}
_WAN_PIPELINE_SCHEMA = {
    "config": {
        "variant": {"t2v", "i2v", "ti2v"},
        "scheduler": dict,
        "latents_mean": Each(list, Between(-1e30, 1e30)),
        "latents_std": Each(list, Between(1e-30, 1e30)),
        "boundary_ratio": Maybe(_SHARE),
        **_VIDEO_DEFAULTS_SCHEMA,
    },
    "parts": dict.fromkeys(VAE_DECODER, dict),
    "files": {TOKENIZER_NAME: int},
}
_PART_NAME = re.compile(r"\w{1,100}", re.ASCII)  # An engine's files are named after it.
COPY_AGAIN = "Copy the bundle again, or export it again."


def read_manifest(folder: str | os.PathLike[str]) -> Manifest:
    """The manifest, after checking it and that each file it lists is there at its full size."""
    if not isinstance(folder, str | os.PathLike):
        raise Error(f"a bundle's folder must be a string or a Path, not {type(folder).__name__}.")
    path = Path(folder) / MANIFEST_NAME
    try:
        manifest = parse(read_limited(path, MAX_RECORD_BYTES))
        _check_manifest(manifest, path)
    except (FileNotFoundError, NotADirectoryError):
        raise Error(
            f"{folder} is not a bundle: there is no {path}. "
            "Give the folder that `python -m export` wrote."
        ) from None
    except OSError as error:
        raise Error(f"cannot read {path}: {error.strerror}. {COPY_AGAIN}") from None
    except ValueError as error:
        raise Error(f"{path} is damaged: {error}. {COPY_AGAIN}") from None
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
    check(manifest, {"format_version": int}, "manifest")
    version = manifest["format_version"]
    if version > FORMAT_VERSION:
        raise Error(
            f"{path} has format version {version}, and this release reads up to "
            f"{FORMAT_VERSION}. Upgrade thor-trt, or export the bundle again with this release."
        )
    if version < 1:
        raise ValueError(f"there is no format version {version}")
    check(manifest, _COMMON_SCHEMA, "manifest")
    if manifest["model"] not in _MODEL_SCHEMAS:
        raise Error(
            f"{path} describes a {manifest['model']!r} model; this release knows "
            f"{', '.join(_MODEL_SCHEMAS)}. Upgrade thor-trt."
        )
    check(manifest, _MODEL_SCHEMAS[manifest["model"]], "manifest")
    if manifest["model"] == "wan22":
        _check_wan(manifest)
    if outside := [name for name in manifest["files"] if not stays_inside(name)]:
        raise ValueError(f"{outside[0]!r} points outside the bundle")
    if (manifest.get("checksums", manifest["files"]) or {}).keys() != manifest["files"].keys():
        raise ValueError("its checksums are not those of its files")
    if not manifest["parts"]:
        raise ValueError("it lists no parts")
    for name, part in manifest["parts"].items():
        if not _PART_NAME.fullmatch(name):
            raise ValueError(f"{name!r} cannot be the name of a part")
        if not {part["onnx"], part["data"]} <= manifest["files"].keys():
            raise ValueError(f"part {name!r} is not among the bundle's files")


def _check_wan(manifest: Any) -> None:
    config = manifest["config"]
    given = {key: x for key, x in _VIDEO_DEFAULTS_SCHEMA.items() if key in config}
    check(config, given, "manifest.config")
    if TEXT_ENCODER not in manifest["parts"]:
        return
    check(manifest, _WAN_PIPELINE_SCHEMA, "manifest")
    if "boundary_ratio" not in config:
        raise ValueError("manifest.config has no 'boundary_ratio'")
    if not len(config["latents_mean"]) == len(config["latents_std"]) > 0:
        raise ValueError("latents_mean and latents_std must have a number for each channel")
    if not manifest["parts"].keys() & {"transformer", "transformer_2"}:
        raise ValueError("it lists no transformer")


def _check_size(path: Path, expected: int) -> None:
    try:
        size = path.stat().st_size if path.is_file() else None  # To read a pipe would hang.
    except OSError:
        size = None
    if size is None:
        raise Error(f"{path} is missing from the bundle. {COPY_AGAIN}")
    if size != expected:
        raise Error(
            f"{path} is truncated or damaged: it has {size} bytes, and the manifest says "
            f"{expected}. {COPY_AGAIN}"
        )
