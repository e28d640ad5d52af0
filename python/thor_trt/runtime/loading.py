"""Open a bundle on a backend. torch is imported only once a backend needs it."""

from __future__ import annotations

import functools
import gc
import importlib.util
import os
import sys
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from thor_trt import library
from thor_trt.bundle import TEXT_ENCODER, VAE_DECODER, VAE_ENCODER, Manifest, read_manifest
from thor_trt.errors import Error

if TYPE_CHECKING:
    import numpy as np

    from thor_trt.runtime.backend import Backend, Graph

Part = Callable[..., dict[str, "np.ndarray"]]

BACKENDS = ("auto", "tensorrt", "cuda", "reference")
_ENTRIES = {
    "wan22": "`thor-trt generate`, thor_trt.WanPipeline or thor_trt.load",
    "qwen3-next": "`thor-trt chat` or thor_trt.LanguageModel",
}
_LARGEST_PART_FOR_CPU = 2**28  # Bytes. Every released model is larger, even in NVFP4.


class Bundle(Mapping[str, Part]):
    """A bundle's parts by name. A part's weights are read when it is first asked for."""

    def __init__(self, folder: Path, manifest: Manifest, backend: Backend) -> None:
        self.backend = backend.name
        self._backend = backend
        self._folder = folder
        self._manifest = manifest
        self._loaded: dict[str, Part] = {}

    def __getitem__(self, name: str) -> Part:
        if name not in self:
            raise _NoSuchPart(f"{self._folder} has no part {name!r}; it has {', '.join(self)}.")
        if name not in self._loaded:
            from thor_trt.runtime.wan_transformer import WanTransformer

            graph = self._backend.open(name)
            if name in (TEXT_ENCODER, *VAE_DECODER, *VAE_ENCODER):
                self._loaded[name] = functools.partial(_call_graph, graph)
            else:
                self._loaded[name] = WanTransformer(graph, self._manifest)
        return self._loaded[name]

    def __contains__(self, name: object) -> bool:
        return name in self._manifest["parts"]

    def __iter__(self) -> Iterator[str]:
        return iter(self._manifest["parts"])

    def __len__(self) -> int:
        return len(self._manifest["parts"])


def _call_graph(graph: Graph, /, **inputs: Any) -> dict[str, np.ndarray]:
    return {name: x.numpy().astype("float32") for name, x in graph.run(inputs).items()}


class _NoSuchPart(Error, KeyError):
    """Also a KeyError, as `Mapping.get` expects."""

    __str__ = Error.__str__


def load(folder: str | os.PathLike[str], backend: str = "auto") -> Bundle:
    """The parts of the bundle in `folder`, each a function from named inputs to named outputs.

    `backend` is "tensorrt", "cuda", "reference" (PyTorch on the CPU) or "auto", which takes the
    first of those that can run and prints its choice.
    """
    return Bundle(Path(folder).resolve(), *open_backend(folder, backend, "wan22"))


def open_backend(
    folder: str | os.PathLike[str], backend: str, model: str
) -> tuple[Manifest, Backend]:
    """The manifest of a bundle of `model` ("wan22" or "qwen3-next"), and what runs its parts."""
    if backend not in BACKENDS:
        raise Error(f"there is no backend {backend!r}; use one of {', '.join(BACKENDS)}.")
    manifest = read_manifest(folder)
    if (found := manifest["model"]) != model:
        raise Error(f"{folder} holds a {found} model. Open it with {_ENTRIES[found]}.")
    root = Path(folder).resolve()
    if backend == "auto":
        return manifest, _choose_backend(root, manifest)
    if backend == "cuda" and (obstacle := _why_not_cuda()):
        raise Error(f"the backend 'cuda' cannot run: {obstacle}")
    return manifest, _create(backend, root, manifest)


def _create(backend: str, folder: Path, manifest: Manifest) -> Backend:
    if backend == "tensorrt":
        from thor_trt.runtime.trt.backend import TensorRtBackend

        return TensorRtBackend(folder, manifest)
    if not importlib.util.find_spec("torch"):
        raise Error(f"the backend {backend!r} needs PyTorch. Install it, or use 'tensorrt'.")
    from thor_trt.runtime.torch_backends import TorchBackend

    if backend == "cuda":
        gc.collect()  # A backend and its graphs form a cycle, so a dropped one may hold memory.
    parts = manifest["parts"].items()
    return TorchBackend(backend, {name: folder / files["onnx"] for name, files in parts})


def _choose_backend(folder: Path, manifest: Manifest) -> Backend:
    if any(folder.glob("*.engine")):
        try:
            backend = _create("tensorrt", folder, manifest)
        except Error as error:
            _say(f"not using the bundle's engines: {error}")
        else:
            _say("using the backend 'tensorrt'.")
            return backend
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
