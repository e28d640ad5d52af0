"""A Qwen checkpoint's files, served under the text model's keys with experts one by one."""

from __future__ import annotations

import re
from dataclasses import replace

from torch import Tensor

from export.checkpoints.repository import Repository
from export.checkpoints.stored_tensor import Storage
from export.checkpoints.tensor_files import FLOAT_TYPES, TensorFiles, find_files
from export.checkpoints.weights import StoredWeights
from export.qwen.config import EMBEDDING, HEAD, Config
from export.qwen.glance import TEXT_PREFIX, check_at_a_glance
from export.qwen.shapes import tensor_shapes
from export.qwen.stacked_experts import UnstackedFiles
from export.rounding.quantise import QuantisedMatrix
from thor_trt.contracts import Shape
from thor_trt.errors import Error

_STEM = "model"
_SKIPPED = {
    "multi-token prediction": re.compile(r"mtp\."),
    "vision": re.compile(r"model\.visual\."),
    "a quantised KV cache (ours is BF16)": re.compile(r".*\.self_attn\.(\w+\.)?[qkv]_scale$"),
}


class QwenCheckpoint:
    """Making one reads and checks the files' headers, and downloads no weights."""

    def __init__(self, repository: Repository, config: Config) -> None:
        names = find_files(repository, "", _STEM)
        if len(names) > 1:
            check_at_a_glance(repository, names[0], _STEM, tensor_shapes(config))
        files = UnstackedFiles(repository, names, config.experts)
        # A head that is stored may have been tuned or quantised apart from the embedding.
        has_head = any(key.startswith(HEAD) for key in files.entries)
        self.config = replace(config, tied_head=config.tied_head and not has_head)
        self.shapes = tensor_shapes(self.config)
        unused = {key: why for why, x in _SKIPPED.items() for key in filter(x.match, files.entries)}
        self.skipped = list(unused.values())  # The purpose of each tensor that is left out.
        keys = [key for key in files.entries if key not in unused]
        self._prefix = TEXT_PREFIX if any(k.startswith(TEXT_PREFIX) for k in keys) else "model."
        expected = {self._stored_name(key): shape for key, shape in self.shapes.items()}
        _check_types(files, keys, expected)
        self.stored = StoredWeights(files, lambda key: None if key in unused else key)
        self.stored.require(expected)

    def tensor(self, key: str, rows: slice = slice(None)) -> Tensor:
        return self.stored.tensor(self._stored_name(key), rows)

    def storage(self, key: str) -> Storage:
        """The embedding is always decoded, and so is a head that is tied to it."""
        if key == EMBEDDING or key not in self.shapes:
            return Storage()
        return self.stored.storage(self._stored_name(key))

    def quantised(self, key: str, rows: slice = slice(None)) -> QuantisedMatrix:
        return self.stored.quantised(self._stored_name(key), rows)

    def input_bound(self, key: str) -> float | None:
        return self.stored.input_bound(self._stored_name(key)) if key in self.shapes else None

    def _stored_name(self, key: str) -> str:
        return self._prefix + key.removeprefix("model.") if key.startswith("model.") else key


def _check_types(files: TensorFiles, keys: list[str], expected: dict[str, Shape]) -> None:
    for key in keys:
        if key.endswith(".qweight"):
            raise Error(
                f"{files.file_of(key)}: {key} holds GPTQ's or AWQ's integers, which the kernels "
                "cannot take. Use an NVFP4, FP8 or BF16 checkpoint."
            )
        dtype = files.entries[key].dtype
        if key in expected and len(expected[key]) != 2 and dtype not in FLOAT_TYPES:
            raise Error(
                f"{files.file_of(key)} stores {key} as {dtype}. Use a checkpoint that quantises "
                "only matrices."
            )
