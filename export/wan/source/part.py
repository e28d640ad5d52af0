"""One transformer, from a folder or a file in any of the layouts that Wan comes in."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import PurePosixPath

from torch import Tensor

from export.checkpoints.lora import Lora
from export.checkpoints.repository import Repository, abridge
from export.checkpoints.stored_weights import StoredWeights
from export.checkpoints.tensor_files import TensorFiles, check_named_file, find_files, refuse_shard
from export.checkpoints.text_files import read_json
from export.checkpoints.weights import Weights
from export.wan.source.config import (
    GATE,
    ORIGINAL_CLASS_NAME,
    SUPPORTED,
    Config,
    from_original,
    infer_sizes,
    parse_config,
)
from export.wan.source.names import to_diffusers
from export.wan.source.shapes import tensor_shapes
from thor_trt.errors import Error

_STEM = "diffusion_pytorch_model"
_FIRST_KEY = "patch_embedding.weight"


@dataclass(frozen=True)
class Part:
    config: Config  # Every constructor argument of diffusers' class, and nothing else.
    weights: Weights
    stored: StoredWeights | None = None  # The files behind `weights`.
    loras: tuple[Lora, ...] = ()  # Those that are merged into `weights`.

    @property
    def has_gate(self) -> bool:
        return f"blocks.0.{GATE}.weight" in self.weights.shapes

    def tensor(self, key: str) -> Tensor:
        """In the type that the checkpoint stores, or in FP32 if that is quantised."""
        return self.weights.tensor(key)

    def state_dict(self) -> dict[str, Tensor]:
        return {key: self.tensor(key) for key in self.weights.shapes}


def part_in_folder(repository: Repository, folder: str) -> Part:
    name = str(PurePosixPath(folder, "config.json"))
    where = repository.describe(name)
    stored = read_json(repository, name) if repository.has(name) else None
    is_original = stored is not None and stored.get("_class_name") == ORIGINAL_CLASS_NAME
    if stored is not None and "model_type" in stored and "_class_name" not in stored:
        raise Error(f"{where} describes a {stored['model_type']!r} model, not Wan. {SUPPORTED}")
    config = None if stored is None or is_original else parse_config(stored, where)
    weights = _open_weights(TensorFiles(repository, find_files(repository, folder, _STEM)))
    if stored is not None:
        weights.quantization_config = stored.get("quantization_config") or {}
        if is_original:
            config = from_original(stored, infer_sizes(weights.shapes, weights.files.where), where)
    return _checked(weights, config)


def part_in_file(repository: Repository, name: str) -> Part:
    check_named_file(name, repository.describe(name))
    refuse_shard(name, repository.describe(name))
    return _checked(_open_weights(TensorFiles(repository, [name])), None)


def _open_weights(files: TensorFiles) -> StoredWeights:
    """What lies outside the transformer's prefix, such as a VAE in the same file, is skipped."""
    keys = list(files.entries)
    ends = [key.removesuffix(_FIRST_KEY) for key in keys if f".{key}".endswith(f".{_FIRST_KEY}")]
    if not ends and any("lora" in key for key in keys):
        raise Error(f"{files.where} is a LoRA. Give it to --lora, and its model to --model.")
    if not ends:
        raise Error(
            f"{files.where} lacks {_FIRST_KEY}, so it is not a whole Wan transformer; it holds "
            f"{abridge(keys) or 'nothing'}. {SUPPORTED}"
        )
    prefix = min(ends, key=len)
    if len(ends) > 1 and prefix:
        raise Error(f"{files.where} holds {len(ends)} transformers. Give one file for each.")

    def rename(key: str) -> str | None:
        return to_diffusers(key.removeprefix(prefix)) if key.startswith(prefix) else None

    return StoredWeights(files, rename)


def _checked(weights: StoredWeights, config: Config | None) -> Part:
    where = weights.files.where
    config = config or parse_config(infer_sizes(weights.shapes, where), where)
    weights.require(tensor_shapes(config, any(f".{GATE}." in key for key in weights.shapes)))
    return Part(config, weights, weights)
