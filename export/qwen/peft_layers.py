"""PEFT's rarer methods. PEFT itself merges them, a layer at a time so that memory stays small."""

from __future__ import annotations

import functools
import importlib.util
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from export.checkpoints.tensor_files import TensorFiles
from export.checkpoints.weights import LazyTensor
from thor_trt.errors import Error

# In these, a layer's result depends on its own tensors alone. VeRA and others share theirs.
_METHODS = (
    *("ADALORA", "C3A", "DELORA", "FOURIERFT", "GRALORA", "HIRA", "HRA", "IA3", "MISS"),
    *("ROAD", "SHIRA", "WAVEFT"),
)
# PEFT takes these parts out of the base weights whenever it loads the file.
_STARTS = ("pissa", "olora")
_WRAPPER = "base_model.model."


def needs_peft(config: Mapping[str, Any]) -> bool:
    return config.get("peft_type") in _METHODS or config.get("init_lora_weights") in _STARTS


class MergedByPeft(LazyTensor):
    """`layer` is what the adapter's `keys` for this matrix start with."""

    def __init__(
        self,
        base: LazyTensor,
        files: TensorFiles,
        config: Mapping[str, Any],
        layer: str,
        keys: Sequence[str],
    ) -> None:
        if not importlib.util.find_spec("peft"):
            raise Error(f"only PEFT can merge {files.where}. Run `pip install peft`.")
        self.shape, self._base, self._files, self._config = base.shape, base, files, config
        self._name, self._keys = layer.removeprefix(_WRAPPER), keys

    def values(self, rows: slice = slice(None)) -> Tensor:
        return _latest(self)[rows].clone()

    @torch.no_grad()
    def whole(self) -> Tensor:
        import peft

        linear = nn.Linear(self.shape[1], self.shape[0], bias=False, device="meta")
        linear.weight = nn.Parameter(self._base.values().float())
        model: nn.Module = linear
        for word in reversed(self._name.split(".")):  # Patterns in the config see its real name.
            parent, child = nn.Module(), model
            parent._modules[word], model = child, parent
        files = self._files
        tensors = {key: files.read(key).view(files.entries[key].shape) for key in self._keys}
        with warnings.catch_warnings(action="ignore"):  # They are about training.
            wrapped = peft.get_peft_model(model, self._own_config())
            unused = peft.set_peft_model_state_dict(wrapped, tensors).unexpected_keys
        if unused:
            raise Error(f"{files.where} holds {unused[0]}, which does not fit its config.")
        return wrapped.merge_and_unload().get_submodule(self._name).weight.data

    def _own_config(self) -> Any:
        import peft

        config = peft.PeftConfig.from_peft_type(**self._config)
        config.task_type = config.modules_to_save = config.exclude_modules = None
        config.target_modules, config.layers_to_transform = {self._name}, None
        if config.peft_type == "ADALORA" and config.rank_pattern:
            own = f"{self._name}.lora_E"
            config.rank_pattern = {k: x for k, x in config.rank_pattern.items() if own in k}
        return config


@functools.lru_cache(maxsize=1)  # A large matrix is asked for in pieces.
def _latest(matrix: MergedByPeft) -> Tensor:
    return matrix.whole()
