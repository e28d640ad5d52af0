"""Experts that a file stacks in one tensor, listed as if it held them one by one.

An expert's matrix or scales are a run of the stack's bytes, so only the headers change.
"""

from __future__ import annotations

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace

from export.checkpoints.repository import Repository
from export.checkpoints.tensor_files import TYPES, Entry, TensorFiles
from export.qwen.options import MTP
from thor_trt.errors import Error

# ModelOpt and transformers join a scale's name with "_", compressed-tensors with ".".
_STACK = re.compile(r"(.*\.experts)\.(gate_up|gate|up|down)_proj(?:[._](\w+))?")
_USUAL_NAMES = {None: "weight", "scale_inv": "weight_scale_inv"}
_FIX = "Use the config that came with these weights, or a checkpoint with its experts one by one."


class UnstackedFiles(TensorFiles):
    def __init__(self, repository: Repository, names: Sequence[str], experts: int) -> None:
        super().__init__(repository, names)
        self._stacks: dict[str, str] = {}  # The stored key, for each that we made.
        for stack in [found for found in map(_STACK.fullmatch, self.entries) if found]:
            try:
                unstacked = list(self._unstack(stack, experts))
            except Error:
                if MTP not in stack[0]:
                    raise
                continue  # As after pruning experts. The drafter then lacks them, and is left out.
            for key, entry in unstacked:
                if key in self.entries:
                    raise Error(f"{self.where} has {key} twice, once in {stack[0]}. Remove one.")
                self.entries[key], self._stacks[key] = entry, stack[0]
            del self.entries[stack[0]]

    def file_of(self, key: str) -> str:
        within = f" (in {self._stacks[key]})" if key in self._stacks else ""
        return super().file_of(key) + within

    def _unstack(self, stack: re.Match[str], experts: int) -> Iterator[tuple[str, Entry]]:
        module, kinds, name = stack[1], stack[2].split("_"), _USUAL_NAMES.get(stack[3], stack[3])
        entry = self.entries[stack[0]]
        what = f"{self.file_of(stack[0])}: {stack[0]} is {entry.dtype} {list(entry.shape)}"
        if entry.dtype not in TYPES:
            raise Error(f"{what}. Use a checkpoint in BF16, FP16, FP32, FP8 or NVFP4.")
        size, shape = TYPES[entry.dtype].itemsize, entry.shape[1:]
        expert_bytes, kind_bytes = size * math.prod(shape), 0
        if math.prod(entry.shape) == 1:  # A scale that all the experts share.
            expert_bytes = 0
        elif entry.shape[0] != experts:
            raise Error(f"{what}, but the config implies {experts} experts. {_FIX}")
        elif shape and shape[0] > 1:  # Else the gate and up share it.
            if shape[0] % len(kinds):
                raise Error(f"{what}, which cannot be cut into a gate's and an up's half. {_FIX}")
            shape, kind_bytes = (shape[0] // len(kinds), *shape[1:]), expert_bytes // len(kinds)
        for expert in range(experts):
            for index, kind in enumerate(kinds):
                offset = entry.offset + expert * expert_bytes + index * kind_bytes
                key = f"{module}.{expert}.{kind}_proj.{name}"
                yield key, replace(entry, shape=shape, offset=offset)
