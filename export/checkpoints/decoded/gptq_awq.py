"""Integers in groups, packed into 32-bit words, as GPTQ, AWQ and AutoRound store them."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from export.checkpoints.decoded.matrix import DecodedMatrix
from export.checkpoints.tensor_files import TensorFiles

_WORD_BITS = 32
_AWQ_ORDER = [0, 4, 1, 5, 2, 6, 3, 7]  # The nibble of a word that holds each of its eight rows.
# By the name in the config: whether the file holds each zero point less one.
_LOWERS_ZEROS = {
    **dict.fromkeys(("gptq", "auto", "auto_round:gptq", "auto_round:auto_gptq"), True),
    **dict.fromkeys(("gptq_v2", "auto_round", "auto_round:gptqmodel"), False),
    **dict.fromkeys(("gemm", "auto_round:awq", "auto_round:auto_awq"), False),
}


class PackedIntegers(DecodedMatrix):
    """All its tensors are transposed. GPTQ packs along the inputs, and AWQ along the outputs."""

    def __init__(self, files: TensorFiles, key: str, config: Mapping[str, Any]) -> None:
        super().__init__(files, key, ("scales", "qzeros", "g_idx"))
        layout = _layout(config)
        if layout not in _LOWERS_ZEROS or not {"scales", "qzeros"} <= self.parts.keys():
            named = (
                f"the layout {layout!r}" if layout else "a layout that config.json does not name"
            )
            raise self._error(
                f"holds GPTQ's or AWQ's integers in {named}. Use a checkpoint in the usual layout "
                "(gptq, gptq_v2 or gemm) with its own config, or one in NVFP4, FP8 or BF16."
            )
        rows, words = (files.entries[self.parts[x]].shape[-1] for x in ("scales", "qzeros"))
        self._bits, self._lowers_zeros = _WORD_BITS * words // rows, _LOWERS_ZEROS[layout]
        self._is_awq = self.shape[1] != rows
        self.kind = f"{'AWQ' if self._is_awq else 'GPTQ'}'s INT{self._bits}"
        packed = self.shape[0]
        self.shape = rows, packed if self._is_awq else packed * _WORD_BITS // self._bits

    def _decode(self, rows: slice) -> Tensor:
        words, zeros = self._files.read(self.key), self._part("qzeros")
        if self._lowers_zeros and _WORD_BITS % self._bits == 0:
            # A whole word at once, as GPTQModel does, since a zero of 0 borrowed from the next.
            zeros += (2**_WORD_BITS - 1) // (2**self._bits - 1)
        zeros = self._unpack(zeros)
        if self._lowers_zeros and _WORD_BITS % self._bits:
            zeros = (zeros + 1) % 2**self._bits
        if self._is_awq:
            first, last, _ = rows.indices(self.shape[0])
            codes = self._unpack(words[:, first // 8 : -(-last // 8)])
            codes = codes[:, first % 8 :][:, : last - first].T
        else:
            codes = self._unpack(words.T[rows])
        groups = torch.arange(self.shape[1]) // -(-self.shape[1] // len(zeros))
        if "g_idx" in self.parts:
            groups = self._part("g_idx")
        return (codes - zeros.T[rows][:, groups]) * self._part("scales").T[rows].float()[:, groups]

    def _unpack(self, words: Tensor) -> Tensor:
        from compressed_tensors.compressors.pack_quantized.helpers import unpack_from_int32

        shape = torch.Size((len(words), words.shape[1] * _WORD_BITS // self._bits))
        codes = unpack_from_int32(words, self._bits, shape).short() + 2 ** (self._bits - 1)
        return codes.unflatten(1, (-1, 8))[..., _AWQ_ORDER].flatten(1) if self._is_awq else codes


def _layout(config: Mapping[str, Any]) -> str | None:
    method = str(config.get("quant_method", "")).replace("_", "-")
    keys, usual = {
        "gptq": (("checkpoint_format", "format"), "gptq"),
        "awq": (("format", "version"), "gemm"),
        "auto-round": (("packing_format", "backend"), "auto"),
    }.get(method, ((), None))
    return next((str(config[key]).lower() for key in keys if config.get(key)), usual)
