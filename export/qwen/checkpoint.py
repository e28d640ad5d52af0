"""A Qwen checkpoint's files, served under the text model's keys with experts one by one."""

from __future__ import annotations

import logging
import re
from collections.abc import Mapping

from safetensors import SafetensorError, safe_open
from torch import Tensor

from export.checkpoint import Checkpoint
from export.qwen.config import HEAD, Config, quantised, tensor_shapes
from export.repository import Folder, Hub, Repository, contents
from thor_trt.contracts import Shape
from thor_trt.errors import Error

logger = logging.getLogger(__name__)

_STEM = "model"
_TEXT_PREFIX = "model.language_model."  # In a checkpoint that also has a vision tower.
_SKIPPED = {"mtp.": "multi-token prediction", "model.visual.": "vision"}
_EXPERT = re.compile(r"(.*\.experts)\.(\d+)\.(gate|up|down)_proj\.weight")
_SCALE = re.compile(r"\.weight_(scale|packed|global_scale)|\.qweight$")


class QwenCheckpoint:
    def __init__(self, repository: Repository, config: Config) -> None:
        self.shapes = tensor_shapes(config)
        self._repository, self._config = repository, config
        self._files = [
            name
            for name in repository.names()
            if name.startswith(_STEM) and name.endswith((".safetensors", ".index.json"))
        ]
        if isinstance(repository, Hub) and not self._files:
            raise Error(
                f"{repository.id} has no safetensors files; {contents(repository)}. "
                "Use a safetensors checkpoint."
            )
        self._stored: Checkpoint | None = None
        self._prefix, self._fused = "model.", False

    def download_bytes(self) -> int:
        return self._repository.download_bytes(self._files)

    def open(self) -> Checkpoint:
        """Fetches the files and checks their headers, once."""
        if self._stored is None:
            folder = self._fetch()
            found = _stored_shapes(folder)
            if any(map(_SCALE.search, found)):
                raise quantised(self._repository.describe(f"{_STEM}*.safetensors"))
            if any(key.startswith(_TEXT_PREFIX) for key in found):
                self._prefix = _TEXT_PREFIX
            main = (key for key in found if key.startswith(self._prefix))
            self._fused = any(key.endswith(".experts.gate_up_proj") for key in main)
            expected = dict(map(self._stored_layout, self.shapes)) | self._unused(found)
            stored = Checkpoint(folder, ".", _STEM, expected)
            stored.open()
            self._stored = stored
        return self._stored

    def tensor(self, key: str, rows: slice = slice(None)) -> Tensor:
        stored = self.open()
        name, _ = self._stored_layout(key)
        if not (self._fused and (expert := _EXPERT.fullmatch(key))):
            return stored.tensor(name, rows)
        index, height = int(expert[2]), self.shapes[key][0]
        first = height if expert[3] == "up" else 0
        return stored.tensor(name, slice(index, index + 1))[0, first : first + height][rows]

    def _fetch(self) -> Folder:
        if isinstance(self._repository, Folder):
            return self._repository
        paths = [self._repository.fetch(name) for name in self._files]
        return Folder(paths[0].parent, self._repository.origin)

    def _stored_layout(self, key: str) -> tuple[str, Shape]:
        """The name and shape of the stored tensor that holds `key`."""
        name, shape = key, self.shapes[key]
        if self._fused and (expert := _EXPERT.fullmatch(key)):
            matrices, kind = (1, "down") if expert[3] == "down" else (2, "gate_up")
            name = f"{expert[1]}.{kind}_proj"
            shape = (self._config.experts, matrices * shape[0], shape[1])
        return re.sub(r"^model\.", self._prefix, name), shape

    def _unused(self, found: Mapping[str, Shape]) -> dict[str, Shape]:
        unused: dict[str, Shape] = {}
        skipped = _SKIPPED | ({HEAD: "a tied head"} if self._config.tied_head else {})
        for prefix, purpose in skipped.items():
            if tensors := {key: shape for key, shape in found.items() if key.startswith(prefix)}:
                logger.info("Leaving out %d tensors for %s.", len(tensors), purpose)
                unused |= tensors
        return unused


def _stored_shapes(folder: Folder) -> dict[str, Shape]:
    shapes: dict[str, Shape] = {}
    for name in Checkpoint(folder, ".", _STEM, {}).files:
        try:
            file = safe_open(folder.fetch(name), framework="np", backend="pread")
        except SafetensorError:
            continue  # `Checkpoint.open` says what is wrong with it.
        shapes |= {key: tuple(file.get_slice(key).get_shape()) for key in file.keys()}  # noqa: SIM118
    return shapes
