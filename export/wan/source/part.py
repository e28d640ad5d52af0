"""One transformer, from a folder or a file in any of the layouts that Wan comes in."""

from __future__ import annotations

import re
from dataclasses import dataclass
from pathlib import PurePosixPath

from torch import Tensor

from export.checkpoints.gguf_files import GgufFiles
from export.checkpoints.lora import Lora
from export.checkpoints.repository import Repository, is_gguf
from export.checkpoints.stored_weights import StoredWeights
from export.checkpoints.tensor_files import TensorFiles, check_named_file, find_files, refuse_shard
from export.checkpoints.text_files import read_json
from export.checkpoints.weights import Weights
from export.wan.source.config import (
    Config,
    check_model,
    from_original,
    infer_sizes,
    is_original,
    parse_config,
)
from export.wan.source.other_models import SUPPORTED, refuse_other_models
from export.wan.source.shapes import tensor_shapes
from thor_trt.adapters.key_names import unwrapped
from thor_trt.errors import Error, abridge
from thor_trt.models.wan_names import GATE, to_diffusers

_STEM = "diffusion_pytorch_model"
_FIRST_KEY = "patch_embedding.weight"
# A pipeline's other models, a trainer's averages, and buffers that follow from the config.
_NEVER_READ = re.compile(
    r"(^|\.)(model_sampling|vae|first_stage_model|cond_stage_model|conditioner|text_encoders?"
    r"|image_encoder|clip\w*|vision_model|visual|(model_)?ema|rope|norm_added_q)\."
    r"|(^|\.)(freqs|_extra_state|spiece_model)$"
)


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
    stored = read_json(repository, name) if repository.has(name) else {}
    check_model(stored, where)
    config = parse_config(stored, where) if stored and not is_original(stored) else None
    files = TensorFiles(repository, find_files(repository, folder, _STEM))
    weights = _open_weights(files, stored.get("quantization_config"))
    if is_original(stored):
        config = from_original(stored, infer_sizes(weights.shapes, weights.files.where), where)
    return _checked(weights, config)


def part_in_file(repository: Repository, name: str) -> Part:
    if is_gguf(name):
        return _checked(_open_weights(GgufFiles(repository, name)), None)
    check_named_file(name, repository.describe(name))
    refuse_shard(name, repository.describe(name))
    return _checked(_open_weights(TensorFiles(repository, [name])), None)


def _open_weights(files: TensorFiles, quantisation: Config | None = None) -> StoredWeights:
    """What the model never reads is skipped, and so is all outside the transformer's prefix."""
    keys = list(files.entries)
    firsts = [key for key in keys if f".{key}".endswith(f".{_FIRST_KEY}")]
    # A vision tower has such a key too, but its patches have no frames.
    ends = [key.removesuffix(_FIRST_KEY) for key in firsts if len(files.entries[key].shape) != 4]
    ends = [end for end in ends if not _NEVER_READ.search(end)] or ends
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
    inside = {key: unwrapped(key.removeprefix(prefix)) for key in keys if key.startswith(prefix)}
    names = {key: to_diffusers(x) for key, x in inside.items() if not _NEVER_READ.search(x)}
    refuse_other_models(names.values(), files.where)
    return StoredWeights(files, names.get, as_comfyui=True, quantization_config=quantisation)


def _checked(weights: StoredWeights, config: Config | None) -> Part:
    where = weights.files.where
    config = config or parse_config(infer_sizes(weights.shapes, where), where)
    weights.require(tensor_shapes(config, any(f".{GATE}." in key for key in weights.shapes)))
    return Part(config, weights, weights)
