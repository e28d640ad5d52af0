"""bitsandbytes' NF4, FP4 and INT8. The files hold the tables, so the package is not needed."""

from __future__ import annotations

import json
import math

import torch
from torch import Tensor

from export.checkpoints.decoded.matrix import DecodedMatrix
from export.checkpoints.tensor_files import TYPES, TensorFiles
from thor_trt.contracts import Shape

_STATES = tuple(f"weight.quant_state.bitsandbytes__{kind}" for kind in ("nf4", "fp4"))
_TABLES = ("weight.absmax", "weight.quant_map", "weight.nested_absmax", "weight.nested_quant_map")


class FourBitMatrix(DecodedMatrix):
    """It is stored flat, high nibble first, in blocks that may straddle rows."""

    kind = "bitsandbytes' 4 bits"

    def __init__(self, files: TensorFiles, key: str) -> None:
        super().__init__(files, key, (*_STATES, *_TABLES))
        self._word_weights = 2 * TYPES[files.entries[key].dtype].itemsize

    def adopt(self, shape: Shape) -> None:
        if math.prod(shape) == self._word_weights * math.prod(self._files.entries[self.key].shape):
            self.shape = shape

    def _decode(self, rows: slice) -> Tensor:
        (name,) = self.parts.keys() & _STATES
        state = json.loads(self._part(name).numpy().tobytes())
        if tuple(state["shape"]) != self.shape:
            raise ValueError(f"it was {state['shape']}")
        scales = self._part("weight.absmax")
        if "weight.nested_absmax" in self.parts:  # The scales are quantised in turn.
            outer = self._part("weight.nested_absmax").repeat_interleave(state["nested_blocksize"])
            scales = self._part("weight.nested_quant_map")[scales.int()] * outer[: len(scales)]
            scales += state["nested_offset"]
        first, last = (row * self.shape[1] for row in rows.indices(self.shape[0])[:2])
        words = slice(first // self._word_weights, last // self._word_weights)
        data = torch.from_numpy(self._files.read_bytes(self.key, words)).flatten()
        levels = self._part("weight.quant_map")[torch.stack([data >> 4, data & 15], 1).int()]
        blocks = torch.arange(first, last).div_(state["blocksize"], rounding_mode="floor")
        return (levels.flatten() * scales[blocks]).view(-1, self.shape[1])


class EightBitMatrix(DecodedMatrix):
    kind = "bitsandbytes' INT8"

    def __init__(self, files: TensorFiles, key: str) -> None:
        super().__init__(files, key, ("SCB", "weight_format"))

    def _decode(self, rows: slice) -> Tensor:
        if "weight_format" in self.parts and self._part("weight_format").any():
            raise ValueError("its codes are in the order of an old GPU's tiles")
        return self._files.read(self.key, rows) * self._part("SCB", rows).float()[:, None] / 127


def bitsandbytes_matrix(files: TensorFiles, key: str) -> DecodedMatrix | None:
    if f"{key}.absmax" in files.entries:
        return FourBitMatrix(files, key)
    if f"{key.rpartition('.')[0]}.SCB" in files.entries:
        return EightBitMatrix(files, key)
    return None
