"""What a video was made with: `WanPipeline.settings`, and the same in an MP4's comment."""

from __future__ import annotations

import hashlib
import json
import logging
import os
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, Literal

from thor_trt.bundle.manifest import Manifest, validated
from thor_trt.errors import Error
from thor_trt.models.description import TypedDict
from thor_trt.video.mp4 import SETTINGS_KEY, opened_mp4

logger = logging.getLogger(__name__)

_STARTS = ("image", "continue_from")
# A choice of the caller's, and the recorded settings that followed from the one that it replaces.
_FOLLOWERS = {
    "preset": ("steps", "guidance", "shift", "sparsity", "dense_steps"),
    "steps": ("dense_steps",),
    **dict.fromkeys(_STARTS, _STARTS),
}


class File(TypedDict):
    """Both are None for what was not given as a file."""

    name: str | None
    sha256: str | None


class Settings(TypedDict):
    """But for the last two, they are named as the pipeline's arguments. They hold no path."""

    prompt: str | None
    negative_prompt: str | None
    seed: int
    width: int
    height: int
    frames: int
    preset: str | None
    steps: int
    guidance: list[float]
    shift: float
    sparsity: float
    dense_steps: int
    step_cache: float
    decoder: Literal["full", "fast"]
    image: File | None
    last_image: File | None
    continue_from: File | None
    arrays: list[str]  # The prompts or latents that were given as arrays.
    model: dict[str, Any]


def describe_model(manifest: Manifest) -> dict[str, Any]:
    return {**manifest["source"], **manifest["options"]}


def describe_file(source: object) -> File | None:
    if source is None:
        return None
    if not isinstance(source, str | os.PathLike) or not Path(source).is_file():
        return {"name": None, "sha256": None}
    with Path(source).open("rb") as file:
        digest = hashlib.file_digest(file, "sha256").hexdigest()
    return {"name": Path(source).name, "sha256": digest}


def read_settings(path: Path) -> Settings:
    with opened_mp4(path) as file:
        comment = file.metadata.get("comment", "")
    try:
        recorded = json.loads(comment)[SETTINGS_KEY]
    except (ValueError, LookupError, TypeError):
        raise Error(
            f"{path} does not say how it was made. Give an MP4 as `thor-trt generate` wrote it: "
            "editors and video sites drop its tags."
        ) from None
    try:
        return validated(Settings, recorded)
    except ValueError as error:
        raise Error(f"cannot read the settings in {path}: {error}. Upgrade thor-trt.") from None


def arguments_like(path: Path, manifest: Manifest, chosen: Collection[str]) -> dict[str, Any]:
    """The pipeline's arguments that made an MP4, less those that the caller has `chosen` anew."""
    settings = read_settings(path)
    if lost := [name for name in settings["arrays"] if name not in chosen]:
        raise Error(
            f"{path} was made in Python, with an array as its {lost[0]}, which it does not hold. "
            "Make it again there."
        )
    then, now = settings["model"], describe_model(manifest)
    if changed := sorted(key for key in then.keys() | now.keys() if then.get(key) != now.get(key)):
        message = "%s was made with another bundle, so this video may differ. What changed: %s."
        logger.warning(message, path, ", ".join(map(ascii, changed)))
    replaced = {"arrays", "model", *chosen, *(x for n in chosen for x in _FOLLOWERS.get(n, ()))}
    arguments = {name: value for name, value in settings.items() if name not in replaced}
    return {
        name: _find(value, name, path) if isinstance(value, dict) else value
        for name, value in arguments.items()
    }


def _find(recorded: Mapping[str, Any], argument: str, video: Path) -> Path:
    name = Path(recorded["name"] or "").name  # A tag cannot point into another folder.
    for folder in (video.parent, Path()) if name else ():
        if describe_file(folder / name) == recorded:
            return folder / name
    what = f"{name!r}, which is not beside it or in this folder, or has changed"
    raise Error(
        f"{video} was made from {what if name else 'pictures that were not in a file'}. "
        f"Give that with --{argument.replace('_', '-')}."
    )
