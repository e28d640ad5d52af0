"""Exports, builds and verifies both whole miniatures, with the commands that a user would run.

An engine of one plugin says nothing of the standard nodes around it, or of the text encoder and the
VAE. These do, and need no download.
"""

from __future__ import annotations

import contextlib
import logging
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from thor_trt.bundle.bound_weights import BIND_VARIABLE
from thor_trt.bundle.manifest import read_manifest, write_manifest
from thor_trt.kernels.children import Result

logger = logging.getLogger(__name__)

Steps = Iterator[tuple[str, Result]]

STEP_SECONDS = 1800
_END_SECONDS = 10
# Image-to-video has every kind of part, and engines for a range of sizes.
_WRITE_WAN = """import sys
from export.wan.source.miniature import write
from export.wan.vae.fast_miniature import write_fast_decoder
write(sys.argv[1], "i2v")
write_fast_decoder(sys.argv[2], "i2v")"""
_SMALL_VIDEO = {"default_size": [96, 64], "default_frames": 9}
_EXPORT_OPTIONS = ("--precision", "nvfp4", "--no-build")


def check() -> Iterator[tuple[str, str, Result]]:
    """The model, the step and its result."""
    for model, steps in {"Wan miniature": _wan, "Qwen miniature": _qwen}.items():
        logger.info("Exporting, building and verifying the %s, which takes minutes", model)
        with tempfile.TemporaryDirectory(prefix="thor-trt-") as folder:
            for step, result in steps(Path(folder)):
                yield model, step, result


def _wan(folder: Path) -> Steps:
    bundle, model, fast = (folder / x for x in ("bundle", "checkpoint", "taew2_1.safetensors"))
    source = "--model", model, "--fast-decoder", fast
    exported = _python("-c", _WRITE_WAN, model, fast)
    if exported.passed:
        exported = _python("-m", "export", "wan22", *source, "--out", bundle, *_EXPORT_OPTIONS)
    yield "export", exported
    if exported.passed:
        manifest = read_manifest(bundle)
        manifest["config"] |= _SMALL_VIDEO
        write_manifest(bundle, manifest)
        yield from _build_and_verify(bundle, ("--frames", "9"), source)


def _qwen(folder: Path) -> Steps:
    bundle = folder / "bundle"
    exported = _python("-m", "export", "qwen3-next", "--out", bundle, *_EXPORT_OPTIONS)
    yield "export", exported
    if exported.passed:
        yield from _build_and_verify(bundle, (), ())


def _build_and_verify(
    bundle: Path, sizes: tuple[str, ...], source: tuple[str | Path, ...]
) -> Steps:
    # Failed tactics have their own rows.
    built = _python("-m", "engines", "build", bundle, *sizes, "--allow-portable")
    yield "engines build", built
    backend = "tensorrt" if built.passed else "cuda"  # What a part without an engine runs on.
    command = "-m", "export", "verify", bundle, *source, "--backend", backend
    yield f"verify on {backend}", _python(*command)


def _python(*words: str | Path) -> Result:
    """The whole output is shown only if the command fails."""
    command = [sys.executable, "-P", "-W", "ignore::DeprecationWarning", *words]
    # A released model's weights stay outside its engines, so the miniature's do too.
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), BIND_VARIABLE: "1"}
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        child = subprocess.Popen(
            command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, env=environment
        )
        try:
            status = child.wait(STEP_SECONDS)
        except subprocess.TimeoutExpired:
            status = None
        finally:
            _end(child)
        log.seek(0)
        output = log.read()
    if status == 0:
        passes = sum(line.startswith("ok  ") for line in output.splitlines())
        return Result(True, f"{passes} comparisons are within their limits" if passes else "")
    print(output, file=sys.stderr)
    return Result(False, _why(status, output))


def _end(child: subprocess.Popen[bytes]) -> None:
    for stop in child.terminate, child.kill:  # On the first, `engines build` ends its builder.
        stop()
        with contextlib.suppress(subprocess.TimeoutExpired):  # One stuck in the driver cannot die.
            child.wait(_END_SECONDS)


def _why(status: int | None, output: str) -> str:
    if status is None:
        return f"it gave no answer in {STEP_SECONDS:g} s"
    if status < 0:
        return f"its process died ({signal.strsignal(-status)})"
    lines = output.strip().splitlines()
    causes = [line for line in lines if line.startswith(("FAIL ", "error: "))]
    return "; ".join(causes or lines[-1:]) or f"it ended with status {status}"
