"""A Qwen checkpoint's files, served under the text model's keys with experts one by one."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from dataclasses import replace

from export.checkpoints.repository import Repository, abridge
from export.checkpoints.stored_weights import StoredWeights, wrong_shape
from export.checkpoints.tensor_files import FLOAT_TYPES, TensorFiles, find_files
from export.checkpoints.text_files import read_json
from export.checkpoints.weights import Computed, Weights
from export.qwen.config import EMBEDDING, HEAD, Config
from export.qwen.shapes import tensor_shapes
from export.qwen.stacked_experts import UnstackedFiles
from thor_trt.contracts import Shape
from thor_trt.errors import Error

_STEM = "model"
_TEXT_PREFIX = "model.language_model."  # In a checkpoint that also has a vision tower.
_MARKS = (".self_attn.q_norm.weight", ".linear_attn.A_log")  # One for each layer, by its kind.
_SKIPPED = {
    "multi-token prediction": re.compile(r"mtp\."),
    "vision": re.compile(r"model\.visual\."),
    "a quantised KV cache (ours is BF16)": re.compile(r".*\.self_attn\.(\w+\.)?[qkv]_scale$"),
}


class QwenCheckpoint(Weights):
    """Making one reads and checks the files' headers, and downloads no weights."""

    def __init__(self, repository: Repository, config: Config) -> None:
        names = find_files(repository, "", _STEM)
        if len(names) > 1:
            _check_at_a_glance(repository, names[0], tensor_shapes(config))
        files = UnstackedFiles(repository, names, config.experts)
        # A head that is stored may have been tuned or quantised apart from the embedding.
        has_head = any(key.startswith(HEAD) for key in files.entries)
        self.config = replace(config, tied_head=config.tied_head and not has_head)
        shapes = tensor_shapes(self.config)
        unused = {key: why for why, x in _SKIPPED.items() for key in filter(x.match, files.entries)}
        self.skipped = list(unused.values())  # The purpose of each tensor that is left out.
        keys = [key for key in files.entries if key not in unused]
        prefix = _TEXT_PREFIX if any(key.startswith(_TEXT_PREFIX) for key in keys) else "model."
        as_stored = {key: key.replace("model.", prefix, 1) for key in shapes}
        expected = {as_stored[key]: shape for key, shape in shapes.items()}
        _check_types(files, keys, expected)
        self.stored = StoredWeights(files, lambda key: None if key in unused else key)
        self.stored.require(expected)
        tensors = {key: self.stored.tensors[name] for key, name in as_stored.items()}
        # The embedding is always decoded, and so is a head that is tied to it.
        tensors[EMBEDDING] = Computed(shapes[EMBEDDING], tensors[EMBEDDING].values)
        super().__init__(tensors)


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


def _check_at_a_glance(
    repository: Repository, first_shard: str, shapes: Mapping[str, Shape]
) -> None:
    """Refuses most wrong configs at once, since all the headers of a large model take seconds.

    A wrong size shows in any shard, and a wrong list of layers in the index.
    """
    shard = TensorFiles(repository, [first_shard])
    for key, entry in sorted(shard.entries.items()):
        expected = shapes.get(_plain(key), entry.shape)
        axes = None if entry.dtype in FLOAT_TYPES else 1  # A quantised row may be packed.
        if entry.shape[:axes] != expected[:axes]:
            raise wrong_shape(shard, key, entry.shape, expected)

    index = f"{_STEM}.safetensors.index.json"
    if not repository.has(index):
        return
    stored, implied = _marks(read_json(repository, index)["weight_map"]), _marks(shapes)
    if odd := sorted(implied - stored or stored - implied):
        raise Error(
            f"{repository.describe(index)} {'holds' if odd[0] in stored else 'lacks'} "
            f"{abridge(odd)}, so it has other layers than the config. Use the config that came "
            "with these weights, or download them again."
        )


def _plain(key: str) -> str:
    return key.replace(_TEXT_PREFIX, "model.", 1)


def _marks(keys: Iterable[str]) -> set[str]:
    marks = (_plain(key) for key in keys if key.endswith(_MARKS))
    return {key for key in marks if key.startswith("model.layers.")}
