"""How every export ends: the manifest, then the engines or the commands to run next."""

from __future__ import annotations

import argparse
import dataclasses
import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from engines import cli as engines
from export.output.replacing import check_replacement, local_checkpoint
from thor_trt.bundle import integrity
from thor_trt.bundle.manifest import (
    FORMAT_VERSION,
    Manifest,
    PartFiles,
    read_manifest,
    write_manifest,
)


def seal(
    args: argparse.Namespace,
    folder: Path,
    model: str,
    origin: dict[str, Any],
    options: Any,
    config: dict[str, Any],
    parts: dict[str, PartFiles],
) -> None:
    """Writes the manifest, which lists every file that is in `folder` by now."""
    check_replacement(args, model, origin)  # Another export may have ended since this one began.
    paths = sorted(folder.iterdir())
    manifest = Manifest(
        format_version=FORMAT_VERSION,
        model=model,
        source=origin,
        options=dataclasses.asdict(options),
        config=config,
        parts=parts,
        files={path.name: path.stat().st_size for path in paths},
        checksums={x.name: digest for x, digest in integrity.checksums(paths, "Checksums").items()},
        checkpoint=local_checkpoint(args, origin),
    )
    write_manifest(folder, manifest)


def will_build(args: argparse.Namespace) -> bool:
    return not args.no_build and engines.can_build()


def build_or_advise(args: argparse.Namespace, library: str, verify_options: Sequence[str]) -> None:
    """`verify_options` tell `verify` where the local files are."""
    integrity.vouch_for(args.out, read_manifest(args.out))
    print(f"Wrote {args.out}.")
    if will_build(args):
        engines.build_from_args(args.out, args)
        return
    verify = ["python", "-m", "export", "verify", str(args.out), *verify_options]
    print(f"To compare it with {library}:\n  {shlex.join(verify)}")
    print(f"To build its engines, on Thor:\n  {engines.build_command(args.out, args)}")
