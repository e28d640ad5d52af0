"""A PEFT adapter's folder: which checkpoint it is for, and that one's weights with it merged."""

from __future__ import annotations

import functools
import re
from collections.abc import Iterator

import torch
from torch import Tensor

from export.checkpoints.config_values import check_fixed
from export.checkpoints.key_names import unwrapped
from export.checkpoints.lora import Lora, merged
from export.checkpoints.lora_keys import LoraKeys, PeftSettings
from export.checkpoints.repository import Repository, abridge, open_repository
from export.checkpoints.stored_tensor import StoredTensor
from export.checkpoints.stored_weights import wrong_shape
from export.checkpoints.tensor_files import TensorFiles, refuse_other_formats
from export.checkpoints.text_files import read_json
from export.checkpoints.weights import Computed, LazyTensor, Weights
from export.qwen.config import EMBEDDING, Config
from thor_trt.contracts import Shape
from thor_trt.errors import Error

ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = "adapter_model.safetensors"

_BASE = "base_model_name_or_path"
_PREFIX = re.compile(r"^(base_model\.|model\.|language_model\.)*")
_NEVER_RUN = re.compile(r"(^|\.)(visual|vision_tower|mtp)\.")
# PEFT wraps the experts' module once for each stack that it adapts.
_ON_A_STACK = re.compile(r"(.*\.experts)(\.base_layer)*\.lora_A\.weight")
_NOT_A_SUM = {"alora_invocation_tokens": None, "layer_replication": None, "use_qalora": False}
_MERGE = "Merge it with PEFT's merge_and_unload, save that to a new folder, and give it to --model."


class Adapter:
    """Making one reads only the config and the header."""

    def __init__(self, repository: Repository) -> None:
        self._repository, self._where = repository, repository.describe(ADAPTER_CONFIG)
        self._config = read_json(repository, ADAPTER_CONFIG)
        check_fixed(self._config, _NOT_A_SUM, self._where, "Such an adapter cannot be merged.")
        if not repository.has(ADAPTER_WEIGHTS):
            for name in filter(lambda x: x.startswith("adapter_model"), repository.names()):
                refuse_other_formats(name, repository.describe(name))
            raise Error(
                f"{self._where} adds an adapter to this model, but {ADAPTER_WEIGHTS} is missing. "
                f"Download that, or remove {ADAPTER_CONFIG} to export the weights as they are."
            )
        self.files = TensorFiles(repository, [ADAPTER_WEIGHTS])

    def open_base(self) -> Repository:
        """As in transformers, only a local folder can be its own adapter's base."""
        home = self._repository
        has_model = any(name.startswith("model") for name in home.names())
        if home.origin["kind"] != "hub" and home.has("config.json") and has_model:
            return home
        try:
            return open_repository(str(self._config.get(_BASE) or ""))
        except Error as error:
            raise Error(str(error).replace("--model", f"{_BASE} in {self._where}")) from None

    def merge_into(self, base: Weights, config: Config) -> Weights:
        where, shapes = self.files.where, base.shapes
        stored = {k: x.shape for k, x in self.files.entries.items() if not _NEVER_RUN.search(k)}
        tensors = dict(base.tensors)

        def find(key: str) -> str | None:
            name = _our_name(key)
            return name if name in shapes else None

        # PEFT's modules_to_save, and the table that it keeps with a LoRA of the head.
        for key in list(stored):
            if name := find(key.replace(".base_layer.", ".")):
                if name == EMBEDDING and config.tied_head:
                    raise Error(f"{where} replaces an embedding that the head is tied to. {_MERGE}")
                if stored.pop(key) != shapes[name]:
                    raise wrong_shape(self.files, key, self.files.entries[key].shape, shapes[name])
                tensors[name] = StoredTensor(self.files, key)
        stacks = [x for x in stored if _ON_A_STACK.fullmatch(x) and _up_key(x) in stored]
        for key in stacks:
            tensors |= self._merge_stack(key, Weights(tensors), config)
            del stored[key], stored[_up_key(key)]
        weights = Weights(tensors)
        if stored or not stacks:
            keys = LoraKeys(where, stored, shapes, find, {}, self._config)
            if keys.unused:
                raise Error(
                    f"{where} holds {abridge(keys.unused)}, which export cannot apply. {_MERGE}"
                )
            weights = merged(weights, [Lora(self.files, keys, 1.0)])
        return weights

    def _merge_stack(
        self, key: str, base: Weights, config: Config
    ) -> Iterator[tuple[str, LazyTensor]]:
        """The halves are [experts * rank, in] and [out, rank * experts]."""
        module, experts = _our_name(_ON_A_STACK.sub(r"\1", key)), config.experts
        down, up = (self.files.entries[x].shape for x in (key, _up_key(key)))
        names: dict[Shape, str] = {
            (2 * config.expert_width, config.width): "gate_up",
            (config.width, config.expert_width): "down",
        }
        stack = names.get(up[:1] + down[1:])
        has_experts = f"{module}.0.up_proj.weight" in base.shapes
        if not (stack and has_experts and up[1:] == down[:1] and down[0] % experts == 0):
            raise Error(f"{self.files.where}: {key} does not fit the model's experts. {_MERGE}")
        settings = PeftSettings(self.files.where, {}, self._config)
        scale = settings.scale(f"{module}.{stack}_proj", down[0] // experts)
        kinds = stack.split("_")

        def values(tensor: LazyTensor, expert: int, half: int, rows: slice) -> Tensor:
            downs, ups = _halves(self.files, key, experts)
            up = ups[expert].chunk(len(kinds))[half][rows]
            return torch.addmm(tensor.values(rows).float(), up, downs[expert], alpha=scale)

        for expert in range(experts):
            for half, kind in enumerate(kinds):
                tensor = base.tensors[name := f"{module}.{expert}.{kind}_proj.weight"]
                yield name, Computed(tensor.shape, functools.partial(values, tensor, expert, half))


@functools.lru_cache(maxsize=2)  # A layer's two stacks, from which hundreds of experts take a part.
def _halves(files: TensorFiles, key: str, experts: int) -> tuple[Tensor, Tensor]:
    down, up = files.read(key).float(), files.read(_up_key(key)).float()
    return down.unflatten(0, (experts, -1)), up.unflatten(1, (-1, experts)).permute(2, 0, 1)


def _up_key(key: str) -> str:
    return key.replace(".lora_A.", ".lora_B.")


def _our_name(key: str) -> str:
    name = _PREFIX.sub("", unwrapped(key))
    return name if name.startswith("lm_head.") else f"model.{name}"
