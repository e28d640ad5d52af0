"""Checkpoints and bundles that every test shares. Treat them as read-only: copy before changing.

They are cached under `build/`, by a digest of the code that makes them.
"""

import fcntl
import functools
import hashlib
import inspect
import json
import shutil
import sys
import time
from importlib.metadata import version
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]

_CACHE = ROOT / "build/test-exports"
_LIBRARIES = ("torch", "diffusers", "transformers", "onnx", "onnxscript", "onnx-graphsurgeon")
_STALE_SECONDS = 3600
_TRACERS = {"export.wan.transformer.tracing": "_trace_one_block", "export.qwen.tracing": "_trace"}


def checkpoint(variant="t2v"):
    """The miniature "t2v", "i2v", "ti2v" or "fastwan", as a whole diffusers pipeline."""
    from export.wan.source import miniature

    return _cached(variant, lambda folder: miniature.write(folder, variant))


def bundle(variant="t2v", *cli_options):
    """What `python -m export wan22 --model CHECKPOINT *cli_options` writes."""

    def export(folder):
        from export.__main__ import main

        paths = ["--model", str(checkpoint(variant)), "--out", str(folder)]
        assert main(["wan22", *paths, "--no-build", *cli_options]) == 0

    return _cached("_".join(("bundle", variant, *cli_options)), export)


def editable_copy(bundle, folder):
    """Without checksums, so that a planted fault looks like one of export's own."""
    manifest = json.loads((shutil.copytree(bundle, folder) / "manifest.json").read_text())
    manifest.pop("checksums", None)
    (folder / "manifest.json").write_text(json.dumps(manifest))
    return folder


def share_traces():
    """A trace takes seconds, so each is made once for all workers. Import the tracers first."""
    for name in _TRACERS.keys() & sys.modules.keys():
        module, function = sys.modules[name], _TRACERS[name]
        setattr(module, function, functools.partial(_trace, module, getattr(module, function)))


def _trace(module, trace, *arguments):
    def write(folder):
        folder.mkdir()
        (folder / "model.onnx").write_bytes(trace(*arguments))

    digest = hashlib.sha256(f"{inspect.getsource(module)}{arguments}".encode()).hexdigest()
    return (_cached(f"trace_{digest[:16]}", write) / "model.onnx").read_bytes()


def _cached(name, make):
    folder = _cache_folder() / name
    with (folder.parent / f"{name}.lock").open("a+") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        lock.seek(0)
        if lock.read() != "done":
            shutil.rmtree(folder, ignore_errors=True)
            make(folder)
            lock.write("done")
    return folder


@functools.cache
def _cache_folder():
    digest = hashlib.sha256(" ".join(map(version, _LIBRARIES)).encode())
    for path in sorted([*ROOT.glob("export/**/*.py"), *ROOT.glob("python/**/*.py")]):
        digest.update(path.read_bytes())
    folder = _CACHE / digest.hexdigest()[:16]
    folder.mkdir(parents=True, exist_ok=True)
    folder.touch()
    for other in _CACHE.iterdir():
        try:
            if time.time() - other.stat().st_mtime > _STALE_SECONDS:
                shutil.rmtree(other)
        except FileNotFoundError:  # Another worker removed it first.
            pass
    return folder
