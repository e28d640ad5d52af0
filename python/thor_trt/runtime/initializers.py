"""Read ONNX initializers as torch tensors."""

from __future__ import annotations

from pathlib import Path

import numpy as np
import onnx
import torch
from torch import Tensor

from thor_trt.bundle import stays_inside
from thor_trt.runtime.standard_ops import TORCH_TYPES


def read_inline(tensor: onnx.TensorProto) -> Tensor:
    return _typed(np.frombuffer(tensor.raw_data, np.uint8).copy(), tensor)


def read_external(model: onnx.ModelProto, folder: Path, device: str) -> dict[str, Tensor]:
    """One at a time, so that weights bound for a GPU do not pile up on the host."""
    return {
        tensor.name: _read_from_file(tensor, folder).to(device)
        for tensor in model.graph.initializer
        if tensor.data_location == onnx.TensorProto.EXTERNAL
    }


def _read_from_file(tensor: onnx.TensorProto, folder: Path) -> Tensor:
    place = {entry.key: entry.value for entry in tensor.external_data}
    if not stays_inside(place["location"]):
        raise ValueError(f"{tensor.name} points outside the bundle")
    path = folder / place["location"]
    offset, length = int(place.get("offset", 0)), int(place["length"])
    if not 0 <= offset <= offset + length <= path.stat().st_size:
        raise ValueError(f"{tensor.name} lies beyond the end of {path.name}")
    return _typed(np.fromfile(path, np.uint8, count=length, offset=offset), tensor)


def _typed(data: np.ndarray, tensor: onnx.TensorProto) -> Tensor:
    return torch.from_numpy(data).view(TORCH_TYPES[tensor.data_type]).reshape(tuple(tensor.dims))
