"""Read ONNX initializers as torch tensors."""

from __future__ import annotations

import os
import threading
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx
import torch
from torch import Tensor

from thor_trt.bundle.manifest import stays_inside
from thor_trt.machine import host_memory
from thor_trt.runtime.eager.standard_ops import TORCH_TYPES

_READERS = 8  # One alone moves a few GB a second, far less than a GPU takes.
_CHUNK_BYTES = 16 << 20


class _Chunk(NamedTuple):
    path: Path
    offset: int
    destination: Tensor  # Of bytes.


def read_inline(tensor: onnx.TensorProto) -> Tensor:
    return _typed(torch.from_numpy(np.frombuffer(tensor.raw_data, np.uint8).copy()), tensor)


def read_external(
    model: onnx.ModelProto, folder: Path, device: str, without: Collection[str] = ()
) -> dict[str, Tensor]:
    weights, chunks = {}, []
    for tensor in model.graph.initializer:
        if tensor.data_location == onnx.TensorProto.EXTERNAL and tensor.name not in without:
            path, offset, length = _place(tensor, folder)
            data = torch.empty(length, dtype=torch.uint8, device=device)
            weights[tensor.name] = _typed(data, tensor)
            for start in range(0, length, _CHUNK_BYTES):
                chunks.append(_Chunk(path, offset + start, data[start : start + _CHUNK_BYTES]))
    with ThreadPoolExecutor(_READERS) as readers:
        list(readers.map(_read_to_host if device == "cpu" else _GpuReader(), chunks))
    return weights


class _GpuReader:
    """Each thread reads through a pinned buffer of its own, so nothing piles up on the host."""

    def __init__(self) -> None:
        self._stream = torch.cuda.current_stream()  # The one that the weights were allocated on.
        self._own = threading.local()

    def __call__(self, chunk: _Chunk) -> None:
        with torch.cuda.stream(self._stream):
            if not hasattr(self._own, "buffer"):
                self._own.buffer = torch.empty(_CHUNK_BYTES, dtype=torch.uint8, pin_memory=True)
            staged = self._own.buffer[: len(chunk.destination)]
            _read_to_host(chunk._replace(destination=staged))
            chunk.destination.copy_(staged)
        host_memory.release_file_cache(chunk.path, chunk.offset, len(staged))


def _read_to_host(chunk: _Chunk) -> None:
    with chunk.path.open("rb") as file:
        count = os.preadv(file.fileno(), [chunk.destination.numpy().data], chunk.offset)
    if count != len(chunk.destination):
        raise ValueError(f"{chunk.path.name} ends early")


def _place(tensor: onnx.TensorProto, folder: Path) -> tuple[Path, int, int]:
    place = {entry.key: entry.value for entry in tensor.external_data}
    if not stays_inside(place["location"]):
        raise ValueError(f"{tensor.name} points outside the bundle")
    path = folder / place["location"]
    offset, length = int(place.get("offset", 0)), int(place["length"])
    if not 0 <= offset <= offset + length <= path.stat().st_size:
        raise ValueError(f"{tensor.name} lies beyond the end of {path.name}")
    return path, offset, length


def _typed(data: Tensor, tensor: onnx.TensorProto) -> Tensor:
    return data.view(TORCH_TYPES[tensor.data_type]).reshape(tuple(tensor.dims))
