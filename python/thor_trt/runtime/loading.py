"""Open a bundle on a backend. torch is imported only once a backend needs it."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from thor_trt.bundle import Manifest, read_manifest
from thor_trt.errors import Error

if TYPE_CHECKING:
    from thor_trt.runtime.backend import Backend
    from thor_trt.runtime.wan_transformer import WanTransformer

BACKENDS = ("auto", "tensorrt", "cuda", "reference")
_ENTRIES = {"wan22": "thor_trt.load", "qwen3-next": "thor_trt.LanguageModel"}
_LARGEST_PART_FOR_CPU = 2**28  # Bytes. Every released model is larger, even in NVFP4.


class Bundle(Mapping[str, "WanTransformer"]):
    """A bundle's parts by name. A part's weights are read when it is first asked for."""

    def __init__(self, folder: Path, manifest: Manifest, backend: Backend) -> None:
        self.backend = backend.name
        self._backend = backend
        self._folder = folder
        self._manifest = manifest
        self._loaded: dict[str, WanTransformer] = {}

    def __getitem__(self, name: str) -> WanTransformer:
        if name not in self:
            raise _NoSuchPart(f"{self._folder} has no part {name!r}; it has {', '.join(self)}.")
        if name not in self._loaded:
            from thor_trt.runtime.wan_transformer import WanTransformer

            self._loaded[name] = WanTransformer(self._backend.open(name), self._manifest)
        return self._loaded[name]

    def __contains__(self, name: object) -> bool:
        return name in self._manifest["parts"]

    def __iter__(self) -> Iterator[str]:
        return iter(self._manifest["parts"])

    def __len__(self) -> int:
        return len(self._manifest["parts"])


class _NoSuchPart(Error, KeyError):
    """Also a KeyError, as `Mapping.get` expects."""

    __str__ = Error.__str__


def load(folder: str | os.PathLike[str], backend: str = "auto") -> Bundle:
    """The parts of the bundle in `folder`, each a function from named inputs to named outputs.

    `backend` is "cuda", "reference" (PyTorch on the CPU) or "auto", which prints its choice.
    """
    return Bundle(Path(folder).resolve(), *open_backend(folder, backend, "wan22"))


def open_backend(
    folder: str | os.PathLike[str], backend: str, model: str
) -> tuple[Manifest, Backend]:
    """The manifest of a bundle of `model` ("wan22" or "qwen3-next"), and what runs its parts."""
    manifest, backend = open_bundle(folder, backend, model)
    from thor_trt.runtime.torch_backends import TorchBackend

    root = Path(folder).resolve()
    parts = {name: root / files["onnx"] for name, files in manifest["parts"].items()}
    return manifest, TorchBackend(backend, parts)


def open_bundle(folder: str | os.PathLike[str], backend: str, model: str) -> tuple[Manifest, str]:
    """The manifest of a bundle of `model`, and the backend that will run it."""
    if backend not in BACKENDS:
        raise Error(f"there is no backend {backend!r}; use one of {', '.join(BACKENDS)}.")
    manifest = read_manifest(folder)
    if (found := manifest["model"]) != model:
        raise Error(f"{folder} holds a {found} model. Open it with {_ENTRIES[found]}.")
    if backend == "tensorrt":
        raise Error(
            "this release builds TensorRT engines but does not run them from Python. "
            "Use the backend 'cuda', which runs the same kernels, or run the engine with trtexec."
        )
    if backend == "cuda" and (obstacle := _why_not_cuda()):
        raise Error(f"the backend 'cuda' cannot run: {obstacle}")
    return manifest, _choose_backend(manifest) if backend == "auto" else backend


def _choose_backend(manifest: Manifest) -> str:
    obstacle = _why_not_cuda()
    if obstacle is None:
        print("thor-trt: using the backend 'cuda'.", file=sys.stderr)
        return "cuda"
    largest = max(manifest["files"][part["data"]] for part in manifest["parts"].values())
    if largest > _LARGEST_PART_FOR_CPU:
        raise Error(
            f"this model ({largest / 2**30:.1f} GiB a part) needs a GPU, but {obstacle} "
            "To run it on the CPU anyway, very slowly, ask for the backend 'reference'."
        )
    print(f"thor-trt: using the backend 'reference' on the CPU, since {obstacle}", file=sys.stderr)
    return "reference"


def _why_not_cuda() -> str | None:
    import torch

    from thor_trt import library

    if not torch.cuda.is_available():
        return "PyTorch finds no GPU (it needs an NVIDIA GPU and a CUDA build of PyTorch)."
    try:
        library.find("kernels")
    except Error as error:
        return str(error)
    return None
