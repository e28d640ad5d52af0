"""A bundle's `manifest.json`: what the folder holds and how it was made. Imports no torch."""

from __future__ import annotations

import functools
import json
import os
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING, Annotated, Any, NotRequired

from thor_trt import models
from thor_trt.errors import Error
from thor_trt.limits import MAX_RECORD_BYTES, read_limited
from thor_trt.models.description import Bounds, TypedDict

if TYPE_CHECKING:
    from pydantic import TypeAdapter

MANIFEST_NAME = "manifest.json"
TOKENIZER_NAME = "tokenizer.json"
TEMPLATE_NAME = "chat_template.jinja"  # A language model's.
FORMAT_VERSION = 1
COPY_AGAIN = "Copy the bundle again, or export it again."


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


class Versioned(TypedDict):
    format_version: Annotated[int, Bounds(ge=1)]


class Manifest(Versioned):
    """File names are relative to the bundle. The keys of `options` and `config` go by `model`."""

    model: str
    source: dict[str, Any]
    options: dict[str, Any]
    config: dict[str, Any]
    parts: dict[str, PartFiles]
    files: dict[str, int]  # Sizes in bytes.
    checksums: NotRequired[dict[str, str]]  # Of the same files. Release 0.1.0 wrote none.
    checkpoint: NotRequired[str | None]  # A digest of where a local checkpoint was.


def read_manifest(folder: str | os.PathLike[str]) -> Manifest:
    """The manifest, after checking it and that each file it lists is there at its full size."""
    path = Path(folder) / MANIFEST_NAME
    try:
        manifest: Manifest = json.loads(read_limited(path, MAX_RECORD_BYTES))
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
    return manifest


def write_manifest(folder: Path, manifest: Manifest) -> None:
    (folder / MANIFEST_NAME).write_text(json.dumps(manifest, indent=2) + "\n")


def stays_inside(name: str) -> bool:
    """Whether a file name taken from a manifest or an index lies within that file's folder."""
    path = PurePosixPath(name)
    return bool(path.parts) and not path.is_absolute() and ".." not in path.parts


def validated(schema: type, fields: Any, *, strict: bool = True) -> Any:
    """JSON's `fields` as a `schema`. Raises ValueError, naming the first place that is wrong."""
    from pydantic import ValidationError  # `--help` must not wait for it.

    try:
        return _adapter(schema).validate_python(fields, strict=strict)
    except ValidationError as error:
        first = error.errors()[0]
        place = ".".join(map(str, first["loc"])) or "its content"
        raise ValueError(f"{place} is wrong ({first['msg']})") from None


@functools.cache
def _adapter(schema: type) -> TypeAdapter[Any]:
    from pydantic import TypeAdapter

    return TypeAdapter(schema)


def _check_manifest(manifest: Manifest, path: Path) -> None:
    """The validated copies are not kept, because they lack the fields of later releases."""
    version = validated(Versioned, manifest)["format_version"]
    if version > FORMAT_VERSION:
        raise Error(
            f"{path} has format version {version}, and this release reads up to "
            f"{FORMAT_VERSION}. Upgrade thor-trt, or export the bundle again with this release."
        )
    validated(Manifest, manifest)
    if (model := models.MODELS.get(manifest["model"])) is None:
        raise Error(
            f"{path} describes a {manifest['model']!r} model; this release knows "
            f"{', '.join(models.MODELS)}. Upgrade thor-trt."
        )
    validated(model.schema(manifest), manifest)
    model.check(manifest)
    if outside := [name for name in manifest["files"] if not stays_inside(name)]:
        raise ValueError(f"{outside[0]!r} points outside the bundle")
    if manifest.get("checksums", manifest["files"]).keys() != manifest["files"].keys():
        raise ValueError("its checksums are not those of its files")
    if not manifest["parts"]:
        raise ValueError("it lists no parts")
    for name, part in manifest["parts"].items():
        models.kind_of(manifest, name)  # Also keeps paths out of the names of engines.
        if not {part["onnx"], part["data"]} <= manifest["files"].keys():
            raise ValueError(f"part {name!r} is not among the bundle's files")


def _check_size(path: Path, expected: int) -> None:
    try:
        size = path.stat().st_size
    except OSError:
        raise Error(f"{path} is missing from the bundle. {COPY_AGAIN}") from None
    if size != expected:
        raise Error(
            f"{path} is truncated or damaged: it has {size} bytes, and the manifest says "
            f"{expected}. {COPY_AGAIN}"
        )
