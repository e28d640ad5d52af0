"""Matrices that compressed-tensors or torchao wrote, which those packages also decode."""

from __future__ import annotations

import functools
import importlib.util
import json
from abc import abstractmethod
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from export.checkpoints.decoded.matrix import DecodedMatrix
from export.checkpoints.tensor_files import TensorFiles
from thor_trt.contracts import Shape

TORCHAO_CODES = "_weight_qdata"

_COMPRESSED_PARTS = (
    *(f"weight_{x}" for x in ("scale", "shape", "zero_point")),
    *(f"input_{x}" for x in ("scale", "zero_point")),
)
_TORCHAO_PARTS = ("scale", "zero_point", "per_tensor_scale", "act_per_tensor_scale")


class _WholeMatrix(DecodedMatrix):
    """The package decodes all its rows at once."""

    def adopt(self, shape: Shape) -> None:
        if shape[:1] == self.shape[:1]:
            self.shape = shape

    def _decode(self, rows: slice) -> Tensor:
        return _latest(self)[rows].to(torch.float32, copy=True)

    @abstractmethod
    def whole(self) -> Tensor: ...


@functools.lru_cache(maxsize=1)  # A large matrix is asked for in pieces.
def _latest(matrix: _WholeMatrix) -> Tensor:
    return matrix.whole()


class CompressedMatrix(_WholeMatrix):
    kind = "compressed-tensors' integers or MX"

    def __init__(self, files: TensorFiles, key: str, config: Mapping[str, Any]) -> None:
        super().__init__(files, key, _COMPRESSED_PARTS)
        self._config = config

    def whole(self) -> Tensor:
        from compressed_tensors.compressors import BaseCompressor
        from compressed_tensors.compressors.format import infer_module_format

        scheme = self._scheme()
        name = scheme.format or infer_module_format(torch.nn.Linear, scheme).value
        tensors = {part: self._part(part) for part in self.parts}
        tensors[self.key.rpartition(".")[2]] = self._files.read(self.key)
        return BaseCompressor.get_value_from_registry(name).decompress(tensors, scheme)["weight"]

    def _scheme(self) -> Any:
        """As in the package, a layer's name outranks a pattern, and that the class "Linear"."""
        from compressed_tensors.quantization import QuantizationScheme
        from compressed_tensors.utils.match import match_name

        layer, groups = self.key.rpartition(".")[0], self._config["config_groups"].values()
        by_target = {target: group for group in groups for target in group["targets"]}
        named = sorted(
            (x for x in by_target if match_name(layer, x)), key=lambda x: ("re:" in x, x)
        )
        return QuantizationScheme.model_validate(by_target[named[0] if named else "Linear"])


class TorchaoMatrix(_WholeMatrix):
    kind = "torchao's format"

    def __init__(self, files: TensorFiles, key: str) -> None:
        super().__init__(files, key, tuple(f"_weight_{x}" for x in _TORCHAO_PARTS))
        if not importlib.util.find_spec("torchao"):
            raise self._error("was quantised by torchao. Run `pip install torchao` to read it.")

    def whole(self) -> Tensor:
        from torchao.prototype.safetensors.safetensors_support import unflatten_tensor_state_dict

        name = self.key.removesuffix(TORCHAO_CODES) + "weight"
        files, keys = self._files, (self.key, *self.parts.values())
        tensors = {key: files.read(key).view(files.entries[key].shape) for key in keys}
        described = {"tensor_names": json.dumps([name]), name: files.metadata[name]}
        return unflatten_tensor_state_dict(tensors, described)[0][name].dequantize()


def compressed_matrix(
    files: TensorFiles, key: str, config: Mapping[str, Any]
) -> DecodedMatrix | None:
    """None for its NVFP4 and FP8, which the kernels can take."""
    layer = key.rpartition(".")[0]
    scales = files.entries.get(f"{layer}.weight_scale")
    if config.get("quant_method") != "compressed-tensors" or not scales:
        return None
    has_mx_scales = scales.dtype == "U8" and f"{layer}.weight_global_scale" not in files.entries
    if has_mx_scales or files.entries[key].dtype in ("I8", "I32"):
        return CompressedMatrix(files, key, config)
    return None
