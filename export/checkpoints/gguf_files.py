"""A GGUF file, which the `gguf` package reads and decodes a tensor at a time."""

from __future__ import annotations

import math
import os
import re
import struct
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import gguf
import torch
from torch import Tensor

from export.checkpoints.hub import MAX_HEADER_BYTES, Hub
from export.checkpoints.repository import Repository
from export.checkpoints.tensor_files import Entry, TensorFiles, opened
from export.checkpoints.text_files import LFS_POINTER
from export.rounding.precision import Layer
from thor_trt.contracts import Shape, WeightFormat
from thor_trt.errors import Error

# Its makers ran it with unquantised activations, and any smaller format would round it again.
GGUF_PRECISION: WeightFormat = "bf16"

_SPLIT = re.compile(r"-\d{5}-of-(?!00001)\d{5}\.gguf$")

Listed = tuple[str, int, Shape, int]  # A tensor's name, ggml type, shape and offset in the file.


class GgufFiles(TensorFiles):
    """A tensor in one of ggml's block formats is listed as FP32, and decoded as it is read."""

    def __init__(self, repository: Repository, name: str) -> None:
        self.block_types: dict[str, gguf.GGMLQuantizationType] = {}
        super().__init__(repository, [name])

    def read(self, key: str, rows: slice = slice(None)) -> Tensor:
        return self._decode(key, self.entries[key], rows)

    def _decode(self, key: str, entry: Entry, rows: slice) -> Tensor:
        if (kind := self.block_types.get(key)) is None:
            return self._read(key, entry, rows)
        weights, size = gguf.GGML_QUANT_SIZES[kind]  # Of a block, which may straddle rows.
        width = math.prod(entry.shape[1:])
        first, last = (row * width for row in rows.indices(entry.shape[0])[:2])
        blocks = Entry(entry.file, "U8", (math.prod(entry.shape) // weights, size), entry.offset)
        data = self._read_bytes(key, blocks, slice(first // weights, -(-last // weights)))
        # The package works on 16 rows at a time, so rows of one block would be slow.
        data = data.reshape(math.gcd(len(data), max(1, (last - first) // entry.shape[-1])), -1)
        try:
            values = torch.from_numpy(gguf.dequantize(data, kind)).flatten()
        except NotImplementedError:
            raise Error(
                f"{self.where} stores {key} as {kind.name}, which the gguf package cannot decode. "
                "Use another of the model's files, such as Q8_0."
            ) from None
        return values[first % weights :][: last - first].view(-1, *entry.shape[1:])

    def _list(self, path: Path) -> Iterator[Listed]:
        reader = gguf.GGUFReader(path)
        if reader.byte_order != "I":
            raise Error(f"{self.where} is big-endian. Use the little-endian file.")
        for tensor in reader.tensors:
            # ComfyUI's converter reshapes a tensor whose rows do not hold whole blocks.
            original = reader.get_field(f"comfy.gguf.orig_shape.{tensor.name}")
            shape = original.contents() if original else tensor.shape.tolist()[::-1]
            yield tensor.name, tensor.tensor_type, tuple(shape), tensor.data_offset

    def _header(self, name: str) -> dict[str, Any]:
        if _SPLIT.search(name):
            raise Error(
                f"{self.where} is only one piece of a model. Join the pieces with llama.cpp's "
                "`llama-gguf-split --merge`, and give --model the result."
            )
        with self._with_header(name) as path, opened(path, self.where) as file:
            if file.read(len(LFS_POINTER)) == LFS_POINTER:
                raise Error(f"{self.where} is only a Git LFS pointer. Run `git lfs pull`.")
            try:
                listed = list(self._list(path))
            except (ValueError, LookupError, struct.error) as error:
                raise Error(
                    f"{self.where} is truncated, or is not a GGUF file that can be read ({error}). "
                    "Download it again, or use another of the model's files."
                ) from None
        header = {}
        for key, number, shape, offset in listed:
            kind = gguf.GGMLQuantizationType(number)
            if in_blocks := gguf.GGML_QUANT_SIZES[kind][0] > 1:
                self.block_types[key] = kind
            dtype = "F32" if in_blocks else kind.name
            header[key] = {"dtype": dtype, "shape": shape, "data_offsets": [offset]}
        return header

    def _open(self, name: str) -> dict[str, Any]:
        self._data_starts[name] = self._repository.fetch(name), 0
        return {}

    @contextmanager
    def _with_header(self, name: str) -> Iterator[Path]:
        """The file, or before its download a sparse one of its size that starts as it does."""
        repository = self._repository
        if not (isinstance(repository, Hub) and repository.download_bytes([name])):
            yield repository.fetch(name)
            return
        with tempfile.NamedTemporaryFile() as file:
            file.write(repository.first_bytes(name, MAX_HEADER_BYTES))
            file.flush()
            os.truncate(file.name, repository.sizes[name])
            yield Path(file.name)


def block_formats(files: TensorFiles) -> list[str]:
    """Those of GGUF that it holds, such as Q4_K."""
    kinds = files.block_types.values() if isinstance(files, GgufFiles) else ()
    return sorted({kind.name for kind in kinds})


def notes_on_gguf(files: TensorFiles, layers: Iterable[Layer]) -> Iterator[str]:
    if not (formats := block_formats(files)):
        return
    start = f"{files.where} holds {', '.join(formats)}, which the kernels lack, so it is decoded"
    if all(layer.weight_format == "bf16" for layer in layers):
        yield (
            f"Note: {start} to BF16. That keeps its quality, but not its small size. --precision "
            "fp8 halves the bytes, but rounds the weights a second time, and the activations too."
        )
    else:
        yield (
            f"Note: {start} and rounded a second time, and activations that its makers left "
            "unquantised are rounded too. The safetensors checkpoint gives a more accurate bundle "
            "of the same size."
        )
