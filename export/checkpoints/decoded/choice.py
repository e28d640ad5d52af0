"""Which format that the kernels lack a matrix is in, and what to tell the user about it."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from export.checkpoints.decoded.bitsandbytes import bitsandbytes_matrix
from export.checkpoints.decoded.by_library import TORCHAO_CODES, TorchaoMatrix, compressed_matrix
from export.checkpoints.decoded.comfyui import Marks, comfy_matrix
from export.checkpoints.decoded.gptq_awq import PackedIntegers
from export.checkpoints.decoded.matrix import DecodedMatrix
from export.checkpoints.tensor_files import TensorFiles
from thor_trt.errors import Error

_CODES = ("weight", "weight_packed", "qweight", TORCHAO_CODES)
# Those that transformers or diffusers load through another package, by their `quant_method`.
_UNREAD_METHODS = {
    *("aqlm", "bitnet", "eetq", "fp_quant", "higgs", "hqq", "metal", "nunchaku", "quanto"),
    *("sdnq", "sinq", "spqr", "vptq"),
}


def as_weight(key: str) -> str:
    """The name that a matrix's codes would have unquantised."""
    layer, _, last = key.rpartition(".")
    return f"{layer}.weight" if layer and last in _CODES else key


def decoded_matrix(
    files: TensorFiles, key: str, config: Mapping[str, Any], marks: Marks | None
) -> DecodedMatrix | None:
    """`config` is the checkpoint's `quantization_config`. With `marks`, ComfyUI's formats count."""
    if key.endswith(".qweight"):
        return PackedIntegers(files, key, config)
    if key.endswith(TORCHAO_CODES):
        return TorchaoMatrix(files, key)
    found = bitsandbytes_matrix(files, key) or compressed_matrix(files, key, config)
    return found or (comfy_matrix(files, key, marks) if marks else None)


def refuse_unread_method(config: Mapping[str, Any], where: str) -> None:
    if (method := str(config.get("quant_method")).lower()) in _UNREAD_METHODS:
        raise Error(
            f"{where} is quantised with {method!r}, which export cannot decode. Use the BF16 "
            "checkpoint that it was made from, or one in NVFP4, FP8, GPTQ or AWQ."
        )


def notes_on_decoding(matrices: Iterable[DecodedMatrix], where: str) -> Iterator[str]:
    if kinds := sorted({matrix.kind for matrix in matrices}):
        yield (
            f"Note: {where} holds {' and '.join(kinds)}, which the kernels lack, so it is decoded. "
            "That keeps its rounding errors but not its size; the BF16 checkpoint gives a more "
            "accurate bundle."
        )
