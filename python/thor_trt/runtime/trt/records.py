"""`<part>.engine.json`: what an engine was built from, for which shapes and on what machine."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import shlex
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from thor_trt.bundle.manifest import Manifest, Versioned, read_manifest, validated
from thor_trt.errors import Error
from thor_trt.limits import MAX_RECORD_BYTES, read_limited
from thor_trt.models.description import Profile
from thor_trt.runtime.trt.installation import checksum

FORMAT_VERSION = 1
_UNREADABLE = (OSError, ValueError)


@dataclass(frozen=True)
class PartPaths:
    onnx: Path
    data: Path
    engine: Path
    record: Path

    @classmethod
    def of(cls, folder: Path, manifest: Manifest, part: str) -> PartPaths:
        files = manifest["parts"][part]
        names = (files["onnx"], files["data"], f"{part}.engine", f"{part}.engine.json")
        return cls(*(folder / name for name in names))

    def stamps(self) -> list[list[int]]:
        """While these stay the same, the files need not be hashed again."""
        stats = (path.stat() for path in (self.onnx, self.data, self.engine))
        return [[stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns] for stat in stats]


@dataclass(frozen=True)
class Record:
    """Two are equal if one's engine can stand for the other's."""

    content_hash: str
    embeds_weights: bool  # If not, the manifest's bindings are inputs of the engine.
    profiles: list[Profile]
    machine: dict[str, str]  # As `installation.describe` gives it.
    switches: dict[str, str]  # The environment variables and verdicts that steered the build.
    options: list[str] = field(compare=False)  # Of `engines build`.
    engine_checksum: str = field(default="", compare=False)
    stamps: list[list[int]] = field(default_factory=list, compare=False)
    adjusts: bool = True  # If not, the engine also holds the weights that a LoRA would write.


class Stale(Error):
    """An engine must be built, or built again."""

    def __init__(
        self, paths: PartPaths, reason: str, options: Sequence[str], *, delete_first: bool = False
    ) -> None:
        command = build_command(paths.engine.parent, options)
        advice = "Delete it, and run" if delete_first else "To build it, run"
        super().__init__(f"{paths.engine.name} {reason}. {advice}:\n  {command}")


def build_command(bundle: Path, options: Sequence[str]) -> str:
    folder = f"./{bundle}" if str(bundle).startswith("-") else str(bundle)
    return shlex.join(["python", "-m", "engines", "build", folder, *options])


def write(paths: PartPaths, record: Record) -> None:
    """The caller vouches that `record` describes the files as they are now."""
    fields = {"format_version": FORMAT_VERSION, **dataclasses.asdict(record)}
    partial = paths.record.with_suffix(".json.partial")
    partial.write_text(json.dumps(fields | {"stamps": paths.stamps()}) + "\n")
    partial.replace(paths.record)


def read(paths: PartPaths, checked: Record | None = None) -> Record:
    """Raises Stale unless the engine is whole and holds what the bundle holds now.

    `checked` is what an earlier call gave, and spares hashing the same files again.
    """
    from thor_trt.bundle import bound_weights

    record = _read_file(paths)
    try:
        stamps = paths.stamps()
        if stamps in (record.stamps, checked and checked.stamps):
            return dataclasses.replace(record, stamps=stamps)
        whole = checksum(paths.engine) == record.engine_checksum
    except OSError as error:
        raise Stale(paths, f"cannot be read ({error.strerror})", record.options) from None
    if not whole:
        raise Stale(paths, "is damaged, or is not the engine that was built", record.options)
    content_hash = bound_weights.content_hash(
        paths.onnx, embed_weights=record.embeds_weights, adjusts=record.adjusts
    )
    if content_hash != record.content_hash:
        raise Stale(paths, "was built from another graph or other weights", record.options)
    return dataclasses.replace(record, stamps=stamps)


def check_machine(paths: PartPaths, record: Record, machine: Mapping[str, str]) -> None:
    for name, here in machine.items():
        if (built := record.machine.get(name)) != here:
            reason = f"was built with the {name} {built}, and this machine has {here}"
            raise Stale(paths, reason, record.options)


def carry_over(old: Path, new: Path) -> None:
    """Puts into the bundle `new` those engines of `old` that still match it."""
    if not any(old.glob("*.engine.json")):
        return
    manifest = read_manifest(new)
    for part in manifest["parts"]:
        paths = PartPaths.of(new, manifest, part)
        try:
            for path in paths.engine, paths.record:
                _link_or_copy(old / path.name, path)
            read(paths)
        except (FileNotFoundError, Stale):  # Any other failure must not cost a good engine.
            for path in paths.engine, paths.record:
                path.unlink(missing_ok=True)


def _link_or_copy(source: Path, destination: Path) -> None:
    try:
        destination.hardlink_to(source)
    except OSError:  # Some file systems, such as exFAT, have no hard links.
        shutil.copyfile(source, destination)


def _read_file(paths: PartPaths) -> Record:
    try:
        return _parse(paths.record)
    except FileNotFoundError:
        unknown = f"has no {paths.record.name}, so its origin is unknown"
        reason = unknown if paths.engine.exists() else "has not been built"
    except _UNREADABLE as error:
        reason = f"has a damaged {paths.record.name} ({error})"
    for other in sorted(paths.record.parent.glob("*.engine.json")):
        with contextlib.suppress(*_UNREADABLE):  # With their options, the other engines are kept.
            options = _parse(other).options
            raise Stale(paths, reason, options)
    raise Stale(paths, reason, [])


def _parse(path: Path) -> Record:
    fields = json.loads(read_limited(path, MAX_RECORD_BYTES))
    if (version := validated(Versioned, fields)["format_version"]) != FORMAT_VERSION:
        raise ValueError(f"it has format version {version}; this release reads {FORMAT_VERSION}")
    record: Record = validated(Record, fields, strict=False)  # Lists become tuples.
    if any(x.smallest.keys() != x.largest.keys() for x in record.profiles):
        raise ValueError("a profile's ends are of different inputs")
    return record
