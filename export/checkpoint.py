"""One model's safetensors files, sharded or not, read a tensor at a time."""

from __future__ import annotations

import json
import math
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from export.repository import Repository, abridge, contents, read_json
from thor_trt.bundle import stays_inside
from thor_trt.contracts import Shape
from thor_trt.errors import Error

_FLOAT_TYPES = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32}
_PICKLE_SUFFIXES = (".bin", ".ckpt", ".pkl", ".pt", ".pth")
_LFS_POINTER_START = b"version https://git-lfs"


class Weights(Protocol):
    @property
    def shapes(self) -> Mapping[str, Shape]: ...

    def tensor(self, key: str, rows: slice = ...) -> Tensor: ...


@dataclass(frozen=True)
class _Stored:
    path: Path
    offset: int
    dtype: str
    shape: Shape


class Checkpoint:
    """The files `<folder>/<stem>*.safetensors`, which must hold exactly `shapes`."""

    def __init__(self, repository: Repository, folder: str, stem: str, shapes: dict[str, Shape]):
        self.shapes = shapes
        self.files = _find_files(repository, folder, stem)
        self._repository = repository
        self._where = repository.describe(folder)
        self._tensors: dict[str, _Stored] = {}

    def download_bytes(self) -> int:
        return self._repository.download_bytes(self.files)

    def holds(self, key: str) -> bool:
        paths = {name: self._repository.fetch(name) for name in self.files}
        return any(key in _read_header(paths[n], self._repository.describe(n)) for n in paths)

    def open(self) -> None:
        """Fetches the files and checks their headers, once."""
        if self._tensors:
            return
        tensors: dict[str, _Stored] = {}
        for name in self.files:
            where = self._repository.describe(name)
            for key, stored in _read_header(self._repository.fetch(name), where).items():
                if key in tensors:
                    raise Error(f"{where} repeats {key} of another shard. Download them again.")
                self._check_tensor(key, stored, where)
                tensors[key] = stored
        if extra := sorted(tensors.keys() - self.shapes.keys()):
            raise Error(
                f"{self._where} holds {abridge(extra)}, which its config has no place for, and "
                "leaving them out would change the model. Use the config that came with these "
                "weights, and merge any LoRA into them first."
            )
        if missing := sorted(self.shapes.keys() - tensors.keys()):
            raise Error(
                f"{self._where} lacks {abridge(missing)}. Download it again, with the config "
                "that came with these weights."
            )
        self._tensors = tensors

    def tensor(self, key: str, rows: slice = slice(None)) -> Tensor:
        """Read, not mapped: every page seen through a mapping would stay in resident memory."""
        self.open()
        stored = self._tensors[key]
        dtype = _FLOAT_TYPES[stored.dtype]
        first, last, _ = rows.indices(stored.shape[0])
        row_bytes = math.prod(stored.shape[1:]) * dtype.itemsize
        size = (last - first) * row_bytes
        data = np.fromfile(stored.path, np.uint8, size, offset=stored.offset + first * row_bytes)
        if len(data) != size:
            raise Error(f"{stored.path} was truncated while {key} was read. Download it again.")
        return torch.from_numpy(data).view(dtype).view(-1, *stored.shape[1:])

    def _check_tensor(self, key: str, stored: _Stored, where: str) -> None:
        if stored.dtype not in _FLOAT_TYPES and key in self.shapes:
            raise Error(
                f"{where} stores {key} as {stored.dtype}. Export from an unquantised checkpoint "
                f"({', '.join(_FLOAT_TYPES)})."
            )
        if stored.shape != self.shapes.get(key, stored.shape):
            raise Error(
                f"{where}: {key} has shape {list(stored.shape)}, but the config implies "
                f"{list(self.shapes[key])}. Use the config that came with these weights."
            )


def _find_files(repository: Repository, folder: str, stem: str) -> list[str]:
    single = f"{folder}/{stem}.safetensors"
    index = f"{single}.index.json"
    if repository.has(index):
        return _files_of_index(repository, folder, index)
    if repository.has(single):
        return [single]
    if pickles := [name for name in repository.names(folder) if name.endswith(_PICKLE_SUFFIXES)]:
        raise Error(
            f"{repository.describe(folder)} has its weights as pickle files ({abridge(pickles)}), "
            "which can run code and are never loaded. Use a safetensors checkpoint."
        )
    raise Error(
        f"{repository.describe(single)} is missing, and so is an index of shards; "
        f"{contents(repository, folder)}. Download the checkpoint again."
    )


def _files_of_index(repository: Repository, folder: str, index: str) -> list[str]:
    where = repository.describe(index)
    weight_map = read_json(repository, index).get("weight_map")
    shards = list(weight_map.values()) if isinstance(weight_map, dict) else []
    if not shards or not all(isinstance(shard, str) for shard in shards):
        raise Error(f"{where} has no valid weight_map. Download it again.")
    shards = sorted(set(shards))
    if outside := [shard for shard in shards if not stays_inside(shard)]:
        raise Error(f"{where} points outside its folder, at {outside[0]}. Download it again.")
    if missing := [shard for shard in shards if not repository.has(f"{folder}/{shard}")]:
        raise Error(f"{where} lists missing shards: {abridge(missing)}. Download them.")
    return [f"{folder}/{shard}" for shard in shards]


def _read_header(path: Path, where: str) -> dict[str, _Stored]:
    """safetensors checks the header against the file, but does not tell us the offsets."""
    with path.open("rb") as file:
        try:
            safe_open(path, framework="np", backend="pread")
        except SafetensorError as error:
            if file.read(len(_LFS_POINTER_START)) == _LFS_POINTER_START:
                raise Error(f"{where} is only a Git LFS pointer. Run `git lfs pull`.") from None
            raise Error(
                f"{where} is truncated or is not a safetensors file ({error}). Download it again."
            ) from None
        header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        data_start = file.tell()
    return {
        key: _Stored(
            path, data_start + entry["data_offsets"][0], entry["dtype"], tuple(entry["shape"])
        )
        for key, entry in header.items()
        if key != "__metadata__"
    }
