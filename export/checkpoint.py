"""One model's safetensors files, sharded or not, read a tensor at a time."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any, Protocol

from safetensors import SafetensorError, safe_open
from torch import Tensor

from export.repository import Repository, abridge, contents, read_json
from thor_trt.bundle import stays_inside
from thor_trt.contracts import Shape
from thor_trt.errors import Error

_FLOAT_TYPES = ("BF16", "F16", "F32")
_PICKLE_SUFFIXES = (".bin", ".ckpt", ".pkl", ".pt", ".pth")
_LFS_POINTER_START = b"version https://git-lfs"


class Weights(Protocol):
    @property
    def shapes(self) -> Mapping[str, Shape]: ...

    def tensor(self, key: str, rows: slice = ...) -> Tensor: ...


class Checkpoint:
    """The files `<folder>/<stem>*.safetensors`, which must hold exactly `shapes`."""

    def __init__(self, repository: Repository, folder: str, stem: str, shapes: dict[str, Shape]):
        self.shapes = shapes
        self.files = _find_files(repository, folder, stem)
        self._repository = repository
        self._where = repository.describe(folder)
        self._holders: dict[str, Any] = {}

    def download_bytes(self) -> int:
        return self._repository.download_bytes(self.files)

    def open(self) -> None:
        """Fetches the files and checks their headers, once."""
        if self._holders:
            return
        holders: dict[str, Any] = {}
        for name in self.files:
            where = self._repository.describe(name)
            file = _open_file(self._repository.fetch(name), where)
            for key in file.keys():  # noqa: SIM118 (not a dict)
                if key in holders:
                    raise Error(f"{where} repeats {key} of another shard. Download them again.")
                self._check_tensor(key, file.get_slice(key), where)
                holders[key] = file
        if extra := sorted(holders.keys() - self.shapes.keys()):
            raise Error(
                f"{self._where} holds {abridge(extra)}, which its config has no place for, and "
                "leaving them out would change the model. Use the config that came with these "
                "weights, and merge any LoRA into them first."
            )
        if missing := sorted(self.shapes.keys() - holders.keys()):
            raise Error(
                f"{self._where} lacks {abridge(missing)}. Download it again, with the config "
                "that came with these weights."
            )
        self._holders = holders

    def tensor(self, key: str, rows: slice = slice(None)) -> Tensor:
        self.open()
        try:
            return self._holders[key].get_slice(key)[rows]
        except SafetensorError as error:
            raise Error(f"cannot read {key} in {self._where}: {error}. Check the file.") from None

    def _check_tensor(self, key: str, header: Any, where: str) -> None:
        if header.get_dtype() not in _FLOAT_TYPES and key in self.shapes:
            raise Error(
                f"{where} stores {key} as {header.get_dtype()}. Export from an unquantised "
                f"checkpoint ({', '.join(_FLOAT_TYPES)})."
            )
        shape = tuple(header.get_shape())
        if shape != self.shapes.get(key, shape):
            raise Error(
                f"{where}: {key} has shape {list(shape)}, but the config implies "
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


def _open_file(path: Path, where: str) -> Any:
    try:
        # Not mapped: every page read through a mapping would stay in our resident memory.
        return safe_open(path, framework="pt", backend="pread")
    except SafetensorError as error:
        with path.open("rb") as file:
            if file.read(len(_LFS_POINTER_START)) == _LFS_POINTER_START:
                raise Error(f"{where} is only a Git LFS pointer. Run `git lfs pull`.") from None
        raise Error(
            f"{where} is truncated or is not a safetensors file ({error}). Download it again."
        ) from None
