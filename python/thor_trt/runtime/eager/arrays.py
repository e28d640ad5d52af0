"""Torch tensors as the arrays of the backends `reference` and `cuda`."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from thor_trt.runtime import host_arrays
from thor_trt.runtime.backend import DeviceArray
from thor_trt.runtime.host_arrays import BFLOAT16


class TorchArray(DeviceArray):
    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor
        self.shape = tuple(tensor.shape)
        self.dtype = _numpy_type(tensor.dtype)

    def numpy(self) -> np.ndarray:
        return _to_numpy(self.tensor.to("cpu", copy=True))

    def __getitem__(self, rows: slice) -> TorchArray:
        return TorchArray(self.tensor[rows.start : rows.stop])

    def reshape(self, shape: Sequence[int]) -> TorchArray:
        return TorchArray(self.tensor.view(*shape))

    def write(self, array: np.ndarray) -> None:
        source = _from_numpy(array)
        self.tensor.copy_(source.pin_memory() if self.tensor.is_cuda else source, non_blocking=True)

    def read_later(self) -> Callable[[], np.ndarray]:
        copy = self.tensor.to("cpu", non_blocking=True, copy=True)
        copied = torch.cuda.current_stream().record_event() if self.tensor.is_cuda else None

        def wait() -> np.ndarray:
            if copied:
                copied.synchronize()
            return _to_numpy(copy)

        return wait

    def gpu_free_bytes(self) -> int | None:
        return torch.cuda.mem_get_info(self.tensor.device)[0] if self.tensor.is_cuda else None

    def __dlpack__(self, **options: Any) -> object:
        return self.tensor.__dlpack__(**options)

    def __dlpack_device__(self) -> tuple[int, int]:
        return self.tensor.__dlpack_device__()


@functools.cache
def _numpy_type(dtype: torch.dtype) -> np.dtype:
    return np.dtype(str(dtype).removeprefix("torch."))


def torch_type(dtype: np.dtype) -> torch.dtype:
    return getattr(torch, dtype.name)


def to_tensor(value: Any, dtype: np.dtype, device: str, name: str) -> Tensor:
    if host_arrays.is_dlpack(value):
        tensor = _share(value, name)
        if tensor.dtype == torch_type(dtype) or (tensor.is_floating_point() and dtype.kind != "i"):
            return tensor.to(device, torch_type(dtype)).contiguous()
        value = _to_numpy(tensor.cpu())
    return _from_numpy(host_arrays.cast(value, dtype, name)).to(device)


def _from_numpy(array: np.ndarray) -> Tensor:
    if array.dtype == BFLOAT16:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def _share(value: Any, name: str) -> Tensor:
    if isinstance(value, TorchArray):
        return value.tensor
    try:
        return value.detach() if isinstance(value, Tensor) else torch.from_dlpack(value)
    except (BufferError, RuntimeError, TypeError, ValueError) as error:
        raise host_arrays.not_numbers(name, error) from None


def _to_numpy(tensor: Tensor) -> np.ndarray:
    if tensor.dtype == torch.bfloat16:
        return tensor.view(torch.int16).numpy().view(BFLOAT16)
    return tensor.numpy()
