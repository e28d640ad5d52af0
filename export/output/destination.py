"""The folder that a bundle goes to: checked first, then filled whole or not at all."""

from __future__ import annotations

import fcntl
import json
import os
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

from thor_trt.bundle.manifest import MANIFEST_NAME
from thor_trt.errors import Error, abridge, amount
from thor_trt.runtime.trt import records

# What `python -m engines build` leaves in a bundle. Only engines that still match outlive it.
_PART_CACHES = (".engine", ".engine.json", ".engine.json.partial")
_TIMING_CACHE, _BUILD_SCRATCH = "timing.cache", ".building-"
_ACCESS_LISTS = ("system.posix_acl_access", "system.posix_acl_default")


def check_destination(out: Path) -> None:
    """`out` may be absent, empty, or a bundle with nothing else in it."""
    out = out.resolve()
    if not (parent := _nearest_existing(out.parent)).is_dir():
        raise Error(f"cannot create {out}: {parent} is a file. Choose another --out.")
    if not out.is_mount() and not os.access(parent, os.W_OK | os.X_OK):
        raise Error(f"cannot write {out}: {parent} is not writable. Choose another --out.")
    if not out.exists():
        return
    if not out.is_dir():
        raise Error(f"{out} is a file. Choose another --out.")
    if out.is_mount() or Path.cwd().is_relative_to(out):
        what = "a mount point" if out.is_mount() else "or holds the current folder"
        raise Error(f"{out} is {what}, so it cannot be replaced. Use --out {out / 'bundle'}.")
    if not os.access(out, os.R_OK | os.W_OK | os.X_OK):  # To move it aside needs that too.
        raise Error(f"{out} is not writable. Change its owner or mode, or choose another --out.")
    own = _bundle_files(out)
    present = (path.relative_to(out) for path in out.rglob("*") if not _is_folder(path))
    if own is None:
        if any(out.iterdir()):
            raise Error(f"{out} exists and is not a bundle. Choose another --out, or remove it.")
    elif others := [str(x) for x in present if str(x) not in own and not _is_build_scratch(x)]:
        raise Error(
            f"replacing the bundle in {out} would delete {abridge(sorted(others))}, which export "
            "did not write. Move them, or choose another --out."
        )


def check_space(needs: Mapping[Path, int]) -> None:
    """`needs` gives the bytes to be written under each path. Those on one disk add up."""
    disks: dict[int, list[Path]] = {}
    for path, size in needs.items():
        if size:
            disks.setdefault(_nearest_existing(path).stat().st_dev, []).append(path)
    for paths in disks.values():
        needed = sum(needs[path] for path in paths)
        free = shutil.disk_usage(_nearest_existing(paths[0])).free
        free += sum(map(_leftover_bytes, paths))
        if needed > free:
            raise Error(
                f"{amount(needed)} must be written to {' and '.join(map(str, paths))}, and the "
                f"disk has {amount(free)} free. Make room, or choose another disk with --out "
                "(HF_HOME, for downloads)."
            )


@contextmanager
def staged(out: Path) -> Iterator[Path]:
    """Yields an empty folder, which takes the place of `out` if the block ends normally."""
    out = out.resolve()
    work = _work_folder(out)
    new, old = work / "new", work / "old"

    def clean_up() -> None:
        if old.exists() and not out.exists():  # Stopped between the two renames.
            old.rename(out)
        for folder in (new, old):
            shutil.rmtree(folder, ignore_errors=True)

    try:
        work.mkdir(parents=True, exist_ok=True)
        with _locked(work, out):
            try:
                clean_up()  # After an export that was killed.
                new.mkdir()
                if out.exists():  # First, so that a private bundle is never open to others.
                    _copy_permissions(out, new)
                yield new
                for path in new.iterdir():
                    for model in (out / path.name, out / MANIFEST_NAME):
                        if model.exists():
                            _copy_permissions(model, path)
                            break
                records.carry_over(out, new)
                for path in (*new.rglob("*"), new):
                    _flush(path)
                check_destination(out)  # An export is long enough for this to have changed.
                if out.exists():
                    out.rename(old)
                new.rename(out)
            finally:
                clean_up()
                if not any(work.iterdir()):
                    work.rmdir()
    except BrokenPipeError:  # From a print, so the folder is not at fault.
        raise
    except OSError as error:
        culprit = f" ({error.filename})" if error.filename else ""
        raise Error(
            f"cannot write {out}: {error.strerror}{culprit}. Fix that, or choose another --out."
        ) from None


def _copy_permissions(source: Path, destination: Path) -> None:
    status = source.stat()
    # Only root may give a file away, and some file systems have no owners, modes or ACLs.
    for owner, group in ((-1, status.st_gid), (status.st_uid, -1)):
        with suppress(OSError):
            os.chown(destination, owner, group)
    with suppress(PermissionError):
        shutil.copymode(source, destination)
    for name in _ACCESS_LISTS:
        with suppress(OSError):
            os.setxattr(destination, name, os.getxattr(source, name))


def _work_folder(out: Path) -> Path:
    return out.parent / f".{out.name}.partial"


def _leftover_bytes(out: Path) -> int:
    """What a killed export wrote, which `staged` removes before it writes."""
    files = (_work_folder(out.resolve()) / "new").glob("*")
    return sum(path.lstat().st_size for path in files)


@contextmanager
def _locked(work: Path, out: Path) -> Iterator[None]:
    descriptor = os.open(work, os.O_RDONLY)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise Error(
                f"another export is writing {out}. Wait, or choose another --out."
            ) from None
        yield
    finally:
        os.close(descriptor)


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _bundle_files(folder: Path) -> set[str] | None:
    """Laxer than `read_manifest`: a bundle with a truncated file is there to be replaced."""
    try:
        manifest = json.loads((folder / MANIFEST_NAME).read_bytes())
        if {"format_version", "model", "parts"} <= manifest.keys():
            caches = (part + suffix for part in manifest["parts"] for suffix in _PART_CACHES)
            return {MANIFEST_NAME, *manifest["files"].keys(), _TIMING_CACHE, *caches}
    except (OSError, ValueError, AttributeError, KeyError, TypeError):
        pass
    return None


def _is_folder(path: Path) -> bool:
    return path.is_dir() and not path.is_symlink()


def _is_build_scratch(path: Path) -> bool:
    return len(path.parts) > 1 and path.parts[0].startswith(_BUILD_SCRATCH)


def _nearest_existing(path: Path) -> Path:
    path = path.resolve()
    return next(candidate for candidate in (path, *path.parents) if candidate.exists())
