"""A Qwen checkpoint's files, served under the text model's keys with experts one by one."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from export.checkpoints.decoded.choice import as_weight
from export.checkpoints.decoded.quantisers import QUANTISERS
from export.checkpoints.decoded.rotations import Rotations
from export.checkpoints.repository import Repository
from export.checkpoints.stored_tensor import StoredTensor
from export.checkpoints.stored_weights import StoredWeights, wrong_shape
from export.checkpoints.tensor_files import FLOAT_TYPES, TensorFiles, find_files
from export.checkpoints.text_files import read_json
from export.checkpoints.weights import Computed, Weights
from export.qwen.config import DENSE_3_5, EMBEDDING, HEAD, HEAD_LAYER, MOE_3_5, NEXT, Config
from export.qwen.options import MTP, is_routed
from export.qwen.shapes import drafter_shapes, tensor_shapes
from export.qwen.stacked_experts import UnstackedFiles
from thor_trt.adapters.key_names import unwrapped
from thor_trt.contracts import Shape
from thor_trt.contracts.gated_attention import GATED_HEAD_WIDTH
from thor_trt.errors import Error, abridge

_STEM = "model"
_EMBEDDING_END = EMBEDDING.removeprefix("model.")
_HEAD = "lm_head."
_MARKS = (".self_attn.q_norm.weight", ".linear_attn.A_log")  # One for each layer, by its kind.
_DRAFTER = "multi-token prediction"
_SKIPPED = {
    "vision": re.compile(r"(^|\.)(visual|vision_tower)\."),
    "a quantised KV cache (ours is BF16)": re.compile(
        r"\.self_attn\.(\w+\.)?(prob|[qkv])_(scale|zero_point)$|_proj\.[kv]_bias$"
    ),
    "positions, which the config determines": re.compile(r"(inv_freq|position_ids)$"),
    _DRAFTER: re.compile(r"(^|\.)mtp\."),
}
_ATTENTION_CLASSES = {
    NEXT: "Qwen3NextAttention",
    DENSE_3_5: "Qwen3_5Attention",
    MOE_3_5: "Qwen3_5MoeAttention",
}
_OUTSIDE = "something outside the language model"  # Such as a trainer's value head.


class QwenCheckpoint(Weights):
    """Making one reads and checks the files' headers, and downloads no weights."""

    def __init__(
        self,
        repository: Repository,
        config: Config,
        files: TensorFiles | None = None,
        quantization_config: Mapping[str, Any] | None = None,
        writers_version: str | None = None,  # Of transformers.
    ) -> None:
        quantisation = quantization_config or {}
        files = files or _open_files(repository, config, quantisation.get("quant_method"))
        prefix, rotations = _prefix(files.entries), Rotations.of(files, quantisation)
        keys = (key for key in files.entries if not (rotations and key in rotations.keys))
        purposes = {key: _left_out_for(key, prefix) for key in keys}
        ours = {key: _our_name(key, prefix) for key, why in purposes.items() if not why}
        # A head that is stored may have been tuned or quantised apart from the embedding.
        has_head = any(name.startswith(_HEAD) for name in ours.values())
        self.config = replace(config, tied_head=config.tied_head and not has_head)
        shapes = tensor_shapes(self.config)
        _check_types(files, ours, shapes)
        self.stored = StoredWeights(files, ours.get, quantization_config=quantisation)
        self.stored.require(shapes)
        tensors = {key: self.stored.tensors[key] for key in shapes}
        if rotations:
            by_version_4 = str(writers_version).startswith("4.")
            tensors |= _folded(rotations, self.stored, self.config, prefix, by_version_4)
            self.config = replace(self.config, tied_head=HEAD not in tensors)
        # The embedding is always decoded, and so is a head that is tied to it.
        tensors[EMBEDDING] = Computed(shapes[EMBEDDING], tensors[EMBEDDING].values)
        super().__init__(tensors)
        self.drafter: StoredWeights | None = None
        self.notes: list[str] = []
        if drafts := [key for key, why in purposes.items() if why == _DRAFTER]:
            try:
                self.drafter = _open_drafter(self.stored, drafts, self.config)
                purposes |= dict.fromkeys(drafts)
            except Error as error:  # The model gives the same answers without it.
                self.notes.append(f"Note: the {_DRAFTER} head cannot be used: {error}")
        self.skipped = list(filter(None, purposes.values()))  # One for each tensor.


def _folded(
    rotations: Rotations, stored: StoredWeights, config: Config, prefix: str, by_version_4: bool
) -> Mapping[str, StoredTensor]:
    """The matrices that change, with a tied head if it comes to differ from the embedding."""
    matrices = {name: x for name, x in stored.by_name.items() if len(x.shape) == 2}
    layers = {name: as_weight(x.key).removesuffix(".weight") for name, x in matrices.items()}
    modules = {x.rsplit(".", n)[0] for x in stored.shapes for n in range(1, x.count("."))}
    others = {prefix + name.removeprefix("model.") for name in modules} - set(layers.values())
    rotations.check_others(sorted(others), _ATTENTION_CLASSES[config.family], GATED_HEAD_WIDTH)
    if config.tied_head:
        matrices[HEAD], layers[HEAD] = matrices[EMBEDDING], HEAD_LAYER
    folded = {}
    for name, matrix in matrices.items():
        # Since transformers 5 no router is `Linear`, and an expert only if a tool has made it so.
        layer, is_linear = layers[name], by_version_4 or ".mlp.gate." not in name
        if rotated := rotations.fold(matrix, layer, is_linear):
            folded[name] = rotated
            is_unsure = is_routed(name) and not (by_version_4 or matrix.parts)
            if is_unsure and not rotations.fold(matrix, layer, is_linear=False):
                raise Error(
                    f"{stored.files.where}: transform_config rotates every Linear layer, and "
                    "nothing shows whether the unquantised experts counted as such. Name them in "
                    "its targets if they did, and else in its ignore."
                )
    stored.decoded += folded.values()
    return {HEAD: matrices[HEAD]} | folded if config.tied_head and EMBEDDING in folded else folded


def _open_drafter(model: StoredWeights, keys: Iterable[str], config: Config) -> StoredWeights:
    ours, shapes = {key: unwrapped(key[key.index(MTP) :]) for key in keys}, drafter_shapes(config)
    _check_types(model.files, ours, shapes)
    drafter = StoredWeights(model.files, ours.get, quantization_config=model.quantization_config)
    drafter.require(shapes)
    return drafter


def _open_files(repository: Repository, config: Config, method: object) -> TensorFiles:
    names = find_files(repository, "", _STEM)
    has_any_shape = any(x.method and x.method == method for x in QUANTISERS)  # Their codes have.
    if len(names) > 1 and not has_any_shape:
        _check_at_a_glance(repository, names[0], tensor_shapes(config))
    return UnstackedFiles(repository, names, config.experts)


def _prefix(keys: Iterable[str]) -> str:
    """What precedes the text model's keys. A vision tower or a trainer's wrapper adds to it."""
    found = [x for x in keys if f".{x}".endswith(f".{_EMBEDDING_END}") and not _left_out_for(x, "")]
    return min(found, key=len, default=EMBEDDING).removesuffix(_EMBEDDING_END)


def _left_out_for(key: str, prefix: str) -> str | None:
    if key.startswith(f"{prefix}layers.") and ".mlp." in key:  # Nearly all of the 300,000 keys.
        return None
    for purpose, pattern in _SKIPPED.items():
        if pattern.search(key):
            return purpose
    return None if key.startswith(prefix) or _HEAD in key or "lora_" in key else _OUTSIDE


def _our_name(key: str, prefix: str) -> str:
    if _HEAD in key:
        return key[key.index(_HEAD) :]
    return f"model.{unwrapped(key.removeprefix(prefix))}"


def _check_types(files: TensorFiles, ours: Mapping[str, str], shapes: Mapping[str, Shape]) -> None:
    for key, name in ours.items():
        dtype = files.entries[key].dtype
        if name in shapes and len(shapes[name]) != 2 and dtype not in FLOAT_TYPES:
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
    index = f"{_STEM}.safetensors.index.json"
    if not repository.has(index):
        return
    keys = read_json(repository, index)["weight_map"]
    prefix, shard = _prefix(keys), TensorFiles(repository, [first_shard])
    for key, entry in sorted(shard.entries.items()):
        expected = shapes.get(_our_name(key, prefix), entry.shape)
        axes = None if entry.dtype in FLOAT_TYPES else 1  # A quantised row may be packed.
        is_flat = entry.shape[1:] == (1,)  # As bitsandbytes stores a matrix.
        if entry.shape[:axes] != expected[:axes] and not is_flat:
            raise wrong_shape(shard, key, entry.shape, expected)
    stored, implied = _marks(keys, prefix), _marks(shapes, "model.")
    if odd := sorted(implied - stored or stored - implied):
        raise Error(
            f"{repository.describe(index)} {'holds' if odd[0] in stored else 'lacks'} "
            f"{abridge(odd)}, so it has other layers than the config. Use the config that came "
            "with these weights."
        )


def _marks(keys: Iterable[str], prefix: str) -> set[str]:
    marks = (key for key in keys if key.endswith(_MARKS) and key.startswith(f"{prefix}layers."))
    return {_our_name(key, prefix) for key in marks}
