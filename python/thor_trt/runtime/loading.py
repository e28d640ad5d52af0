"""Open a bundle on a backend. torch is imported only once a backend needs it."""

from __future__ import annotations

import importlib.util
import os
import sys
from pathlib import Path

from thor_trt import library
from thor_trt.bundle import integrity
from thor_trt.bundle.manifest import Manifest, read_manifest
from thor_trt.errors import Error
from thor_trt.models import MODELS
from thor_trt.runtime.backend import Backend

BACKENDS = ("auto", "tensorrt", "cuda", "reference")
_LARGEST_PART_FOR_CPU = 2**28  # Bytes. Every released model is larger, even in NVFP4.


def open_backend(
    folder: str | os.PathLike[str], backend: str, model: str | None = None
) -> tuple[Manifest, Backend]:
    """The manifest of a bundle and what runs its parts. It must be of `model`, if given."""
    if backend not in BACKENDS:
        raise Error(f"there is no backend {backend!r}; use one of {', '.join(BACKENDS)}.")
    manifest = read_manifest(folder)
    if model not in (None, found := manifest["model"]):
        raise Error(f"{folder} holds a {found} model. Open it with {MODELS[found].entries}.")
    root = Path(folder).resolve()
    if backend == "cuda" and (obstacle := _why_not_cuda()):
        raise Error(f"the backend 'cuda' cannot run: {obstacle}")
    watch = integrity.Watch(root, manifest)
    if backend == "auto":
        opened = _choose_backend(root, manifest)
    else:
        opened = _create(backend, root, manifest)
    integrity.check(root, manifest)
    opened.require_unchanged = watch
    return manifest, opened


def _create(backend: str, folder: Path, manifest: Manifest) -> Backend:
    if backend == "tensorrt":
        from thor_trt.runtime.trt.backend import TensorRtBackend

        return TensorRtBackend(folder, manifest)
    if not importlib.util.find_spec("torch"):
        raise Error(f"the backend {backend!r} needs PyTorch. Install it, or use 'tensorrt'.")
    from thor_trt.runtime.eager.backend import TorchBackend

    parts = manifest["parts"].items()
    return TorchBackend(backend, {name: folder / files["onnx"] for name, files in parts})


def _choose_backend(folder: Path, manifest: Manifest) -> Backend:
    if any(folder.glob("*.engine")):
        try:
            return _with_engines(folder, manifest)
        except Error as error:
            _say(f"not using the bundle's engines: {error}")
    obstacle = _why_not_cuda()
    if obstacle is None:
        _say("using the backend 'cuda'.")
        return _create("cuda", folder, manifest)
    largest = max(manifest["files"][part["data"]] for part in manifest["parts"].values())
    if largest > _LARGEST_PART_FOR_CPU:
        raise Error(
            f"this model ({largest / 2**30:.1f} GiB a part) needs a GPU, but {obstacle} "
            "With TensorRT, run `python -m engines build` on the bundle first. "
            "To run it on the CPU anyway, very slowly, ask for the backend 'reference'."
        )
    _say(f"using the backend 'reference' on the CPU, since {obstacle}")
    return _create("reference", folder, manifest)


def _with_engines(folder: Path, manifest: Manifest) -> Backend:
    """As many as can be used. The other parts run on `cuda`."""
    from thor_trt.runtime.trt.backend import unusable_engines
    from thor_trt.runtime.trt.mixed import MixedBackend
    from thor_trt.runtime.trt.records import Stale

    try:
        backend = _create("tensorrt", folder, manifest)
    except Stale as error:
        unusable = unusable_engines(folder, manifest)
        if len(unusable) == len(manifest["parts"]):
            raise
        names = ", ".join(unusable)
        if obstacle := _why_not_cuda():
            raise Error(f"{error}\nThe backend 'cuda' cannot run {names}: {obstacle}") from None
    else:
        _say("using the backend 'tensorrt'.")
        return backend
    rest = manifest.copy()
    rest["parts"] = {part: manifest["parts"][part] for part in unusable}
    backend = MixedBackend(folder, manifest, _create("cuda", folder, rest))
    for part, reason in unusable.items():
        _say(f"{part} runs on the backend 'cuda', since {reason}")
    _say("using the backend 'tensorrt' for the other parts.")
    return backend


def _say(message: str) -> None:
    print(f"thor-trt: {message}", file=sys.stderr)


def _why_not_cuda() -> str | None:
    if not importlib.util.find_spec("torch"):
        return "PyTorch is not installed."
    import torch

    if not torch.cuda.is_available():
        return "PyTorch finds no GPU (it needs an NVIDIA GPU and a CUDA build of PyTorch)."
    try:
        library.find("kernels")
    except Error as error:
        return str(error)
    return None
