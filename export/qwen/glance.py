"""Refuses most wrong configs at once. To read all the headers of a large model takes seconds."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

from export.checkpoints.repository import Repository
from export.checkpoints.tensor_files import FLOAT_TYPES, TensorFiles
from export.checkpoints.text_files import read_json
from export.checkpoints.weights import wrong_shape
from export.messages import abridge
from thor_trt.contracts import Shape
from thor_trt.errors import Error

TEXT_PREFIX = "model.language_model."  # In a checkpoint that also has a vision tower.
_MARKS = (".self_attn.q_norm.weight", ".linear_attn.A_log")  # One for each layer, by its kind.


def check_at_a_glance(
    repository: Repository, first_shard: str, stem: str, shapes: Mapping[str, Shape]
) -> None:
    """A wrong size shows in any shard, and a wrong list of layers in the index."""
    shard = TensorFiles(repository, [first_shard])
    for key, entry in sorted(shard.entries.items()):
        expected = shapes.get(_plain(key), entry.shape)
        axes = None if entry.dtype in FLOAT_TYPES else 1  # A quantised row may be packed.
        if entry.shape[:axes] != expected[:axes]:
            raise wrong_shape(shard, key, entry.shape, expected)

    index = f"{stem}.safetensors.index.json"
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
    return key.replace(TEXT_PREFIX, "model.", 1)


def _marks(keys: Iterable[str]) -> set[str]:
    marks = (_plain(key) for key in keys if key.endswith(_MARKS))
    return {key for key in marks if key.startswith("model.layers.")}
