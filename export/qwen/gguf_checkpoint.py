"""Qwen in GGUF. transformers gives the config and tokenizer, and undoes llama.cpp's layout."""

from __future__ import annotations

import math
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import gguf
import torch
import transformers
from torch import Tensor
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key
from transformers.integrations import gguf as integration

from export.checkpoints.gguf_files import GgufFiles, Listed
from export.checkpoints.repository import Repository
from export.checkpoints.tensor_files import Entry
from export.qwen.options import EXAMPLE_MODEL, MTP
from thor_trt.errors import Error

_ARCHITECTURES = ("qwen35", "qwen35moe")
_NEXTN = {
    "eh_proj": "fc",
    "enorm": "pre_fc_norm_embedding",
    "hnorm": "pre_fc_norm_hidden",
    "shared_head_norm": "norm",
}


class QwenGguf(GgufFiles):
    """Its entries have transformers' names and shapes, with the experts one by one."""

    stored_config: dict[str, Any]
    tokenizer: Any
    notes: list[str]

    def __init__(self, repository: Repository, name: str) -> None:
        super().__init__(repository, name)
        config = transformers.AutoConfig.for_model(**self.stored_config)
        rules = integration.get_gguf_conversion_mapping(self._architecture, config)
        renamings = [rule for rule in rules if isinstance(rule, WeightRenaming)]
        converters = [rule for rule in rules if isinstance(rule, WeightConverter)]
        steps = {pattern: x.operations for x in converters for pattern in x.source_patterns}
        self._sources: dict[str, tuple[str, Entry, list[Any]]] = {}
        stored, self.entries = self.entries, {}

        def rename(key: str) -> tuple[str, Any]:
            """transformers drops the block after the last layer, which is the drafter."""
            if (rest := key.removeprefix(f"blk.{config.num_hidden_layers}.")) == key:
                return rename_source_key(key, renamings, converters)
            if (name := rest.removeprefix("nextn.").removesuffix(".weight")) in _NEXTN:
                pattern = rename("output_norm.weight")[1] if "norm" in name else None
                return f"{MTP}{_NEXTN[name]}.weight", pattern
            ours, pattern = rename(f"blk.0.{rest}")
            return MTP + ours.removeprefix("model."), pattern

        for key, entry in stored.items():
            ours, pattern = rename(key)
            if ".experts." in ours:
                self._add_experts(ours.rpartition(".")[0], key, entry)
            else:
                self._sources[ours] = key, entry, steps.get(pattern, [])
                shape = _convert(
                    torch.empty(entry.shape, device="meta"), steps.get(pattern, [])
                ).shape
                self.entries[ours] = replace(entry, shape=tuple(shape))

    def read(self, key: str, rows: slice = slice(None)) -> Tensor:
        stored, entry, steps = self._sources[key]
        if not steps:
            return self._decode(stored, entry, rows)
        return _convert(self._decode(stored, entry, slice(None)), steps)[rows]

    def _add_experts(self, module: str, key: str, stack: Entry) -> None:
        """transformers would join the gate's stack to the up's, which we have no use for."""
        kind = key.split(".")[2].removeprefix("ffn_").removesuffix("_exps")
        weights, size = gguf.GGML_QUANT_SIZES[
            self.block_types.get(key) or gguf.GGMLQuantizationType[stack.dtype]
        ]
        stride = math.prod(stack.shape[1:]) // weights * size
        for index in range(stack.shape[0]):
            name = f"{module}.{index}.{kind}_proj.weight"
            entry = replace(stack, shape=stack.shape[1:], offset=stack.offset + index * stride)
            self.entries[name], self._sources[name] = entry, (key, entry, [])

    def _list(self, path: Path) -> Iterator[Listed]:
        """The gguf package would make an array of each of the vocabulary's tokens."""
        metadata, names = integration.read_gguf_metadata(str(path))
        self._architecture = architecture = metadata["general.architecture"]
        if architecture not in _ARCHITECTURES:
            raise Error(
                f"{self.where} is GGUF of the architecture {architecture!r}. Of our models, "
                f"transformers reads only Qwen3.5's ({', '.join(_ARCHITECTURES)}), and so does "
                f"export. Give --model the safetensors checkpoint, such as {EXAMPLE_MODEL}."
            )
        try:
            header = integration.GgufHeader.from_file(str(path))
        except ValueError as error:  # The header was read above, so only a type can be at fault.
            reason = str(error).replace(str(path), "it")
            raise Error(
                f"transformers cannot read {self.where}: {reason} Use another of the model's "
                "files, such as Q8_0."
            ) from None
        for tensor in header.tensors:
            offset = header.data_start + tensor.offset
            if offset + tensor.nbytes > path.stat().st_size:
                raise ValueError(f"it ends before {tensor.name} does")
            yield tensor.name, tensor.ggml_type, tensor.shape, offset
        self.stored_config, self.notes = integration.get_gguf_config(metadata, names), []
        if (scaling := metadata.get(f"{architecture}.rope.scaling.type", "none")) != "none":
            self.notes.append(
                f"Note: as in transformers, this file's {scaling} RoPE scaling has no effect. For "
                "the longer context, export the safetensors checkpoint."
            )
        with tempfile.TemporaryDirectory() as scratch:  # Away from any other model's files.
            Path(scratch, "model.gguf").symlink_to(path.resolve())
            self.tokenizer = transformers.AutoTokenizer.from_pretrained(
                scratch, gguf_file="model.gguf", trust_remote_code=False, local_files_only=True
            )


def _convert(values: Tensor, steps: list[Any]) -> Tensor:
    for step in steps:
        (values,) = step.convert({"": values}, source_patterns=[""], target_patterns=[""]).values()
    return values
