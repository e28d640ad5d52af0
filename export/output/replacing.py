"""Whether an export may take the place of the bundle in `--out`."""

from __future__ import annotations

import argparse
import hashlib
import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from thor_trt import command_line
from thor_trt.bundle.manifest import MANIFEST_NAME
from thor_trt.errors import Error


def local_checkpoint(args: argparse.Namespace, origin: Mapping[str, Any]) -> str | None:
    """Tells apart checkpoints of one name, such as two runs' `final`, without showing a path."""
    if origin["kind"] in ("hub", "miniature"):
        return None
    models = [args.model] if isinstance(args.model, str) else args.model
    places = (os.fsencode(_place(command_line.path(model))) for model in models)
    return hashlib.sha256(b"\0".join(sorted(places))).hexdigest()[:16]


def _place(path: Path) -> Path:
    if path.is_file():  # Not its link, since the Hub's cache keeps each file under its hash.
        return path.parent.resolve() / path.name
    return path.resolve() if path.is_dir() else path  # On the Hub.


def check_replacement(args: argparse.Namespace, model: str, origin: Mapping[str, Any]) -> str:
    """A line that says what will be replaced, if anything. Call `check_destination` first."""
    path: Path = args.out / MANIFEST_NAME
    if not path.exists():
        return ""
    old = json.loads(path.read_bytes())
    source = old.get("source", {})
    engines = ", with its engines" if any(args.out.glob("*.engine")) else ""
    held = f"{_describe(old['model'], source)}{engines}"
    is_same = (
        old["model"] == model
        and all(source.get(key) == origin.get(key) for key in ("kind", "id", "name", "files"))
        and old.get("checkpoint") in (None, local_checkpoint(args, origin))
    )
    if not (is_same or args.force or source.get("kind") == "miniature"):
        new = _describe(model, origin)
        if new == _describe(old["model"], source):
            new = "a checkpoint of that name in another place"
        raise Error(
            f"{args.out} holds {held}, and this export is of {new}. "
            "Choose another --out, or add --force to replace it."
        )
    return f"Replacing the bundle in {args.out}: {held}."


def _describe(model: str, source: Mapping[str, Any]) -> str:
    if source.get("kind") == "miniature":
        return f"the miniature of {model}"
    names = (source.get("id"), source.get("name"), *source.get("files", ()))
    return f"{model} from {', '.join(filter(None, names))}"
