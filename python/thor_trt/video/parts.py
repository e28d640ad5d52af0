"""`thor_trt.load`: a Wan bundle's parts, each a function from named inputs to named outputs."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, Self

import numpy as np

from thor_trt.bundle.manifest import Manifest
from thor_trt.bundle.onnx_files import read_model
from thor_trt.errors import Error
from thor_trt.models import kind_of
from thor_trt.models.wan import (
    FRAMES_MEAN,
    MODEL,
    PACKED_FRAMES,
    TEXT_ENCODER_KIND,
    TRANSFORMER_KIND,
    VAE_DECODER,
    VAE_ENCODER,
)
from thor_trt.runtime.backend import Backend, Graph
from thor_trt.runtime.loading import open_backend
from thor_trt.video.transformer import WanTransformer
from thor_trt.video.vae import empty_cache

Part = Callable[..., dict[str, np.ndarray]]


class _Lease:
    """Held by a bundle and by each of its parts. The weights go with the last of them."""


class Bundle(Mapping[str, Part]):
    """A bundle's parts by name. A part's weights are read when it is first asked for.

    `close`, or the end of a `with` block, frees them all.
    """

    def __init__(self, folder: Path, manifest: Manifest, backend: Backend) -> None:
        self.backend = backend.name
        self._backend = backend
        self._folder = folder
        self._manifest = manifest
        self._loaded: dict[str, Part] = {}
        self._lease, self._closed = _Lease(), False
        backend.close_with(self._lease)

    def close(self) -> None:
        with self._backend.lock:
            self._closed = True
            self._loaded.clear()
            self._backend.close_all()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __getitem__(self, name: str) -> Part:
        if name not in self:
            raise _NoSuchPart(f"{self._folder} has no part {name!r}; it has {', '.join(self)}.")
        with self._backend.lock:
            if self._closed:
                raise Error("this bundle is closed. Open it again with thor_trt.load.")
            if name not in self._loaded:
                self._loaded[name] = self._open(name)
                vars(self._loaded[name])["_lease"] = self._lease
            return self._loaded[name]

    def _open(self, name: str) -> Part:
        graph, kind = self._backend.open(name), kind_of(self._manifest, name)
        if kind is TRANSFORMER_KIND:
            return WanTransformer(graph, self._manifest, name)
        if kind is TEXT_ENCODER_KIND:
            tokens = _vocabulary(self._folder / self._manifest["parts"][name]["onnx"])
            return functools.partial(_encode_text, graph, tokens, self._manifest)
        starts = name in (VAE_DECODER[0], VAE_ENCODER[0])
        return functools.partial(_start_video if starts else _call_graph, graph)

    def __contains__(self, name: object) -> bool:
        return name in self._manifest["parts"]

    def __iter__(self) -> Iterator[str]:
        return iter(self._manifest["parts"])

    def __len__(self) -> int:
        return len(self._manifest["parts"])


def _call_graph(graph: Graph, /, **inputs: Any) -> dict[str, np.ndarray]:
    wanted = [name for name in graph.outputs if name not in (PACKED_FRAMES, FRAMES_MEAN)]
    with graph.backend.lock:
        return {name: x.numpy().astype("float32") for name, x in graph.run(inputs, wanted).items()}


def _start_video(graph: Graph, /, **inputs: Any) -> dict[str, np.ndarray]:
    """A first frame has no past, so its caller need not bring the caches that it fills."""
    source = "latents" if "latents" in graph.inputs else "frames"
    if inputs.get(source) is not None:
        with graph.backend.lock:
            given = graph.backend.upload(inputs[source], graph.inputs[source].dtype, name=source)
            graph.check({source: given.shape})
            inputs = empty_cache(graph, source, given.shape) | inputs | {source: given}
    return _call_graph(graph, **inputs)


def _encode_text(
    graph: Graph, vocabulary: int, manifest: Manifest, /, **inputs: Any
) -> dict[str, np.ndarray]:
    """Both inputs index tables, where a wrong value would fault the GPU or give nonsense."""
    backend, longest = graph.backend, manifest["config"]["text_tokens"]
    for name, count in {"input_ids": vocabulary, "attention_mask": 2}.items():
        if inputs.get(name) is not None:
            with backend.lock:
                values = backend.upload(inputs[name], graph.inputs[name].dtype, name=name).numpy()
            if values.size > longest:
                raise Error(f"{name} has the shape {list(values.shape)}; give [1, 1 to {longest}].")
            if (outside := values[(values < 0) | (values >= count)]).size:
                raise Error(f"{name} holds {outside[0]}; give values from 0 to {count - 1}.")
    return _call_graph(graph, **inputs)


def _vocabulary(text_encoder: Path) -> int:
    graph = read_model(text_encoder).graph
    tables = {node.input[0] for node in graph.node if "input_ids" in node.input[1:]}
    return next(int(tensor.dims[0]) for tensor in graph.initializer if tensor.name in tables)


class _NoSuchPart(Error, KeyError):
    """Also a KeyError, as `Mapping.get` expects."""

    __str__ = Error.__str__


def load(folder: str | os.PathLike[str], backend: str = "auto") -> Bundle:
    """The parts of the bundle in `folder`, each a function from named inputs to named outputs.

    `backend` is "tensorrt", "cuda", "reference" (PyTorch on the CPU) or "auto", which takes the
    first of those that can run and prints its choice.
    """
    return Bundle(Path(folder).resolve(), *open_backend(folder, backend, MODEL))
