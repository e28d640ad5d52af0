"""A Wan transformer that is called as diffusers' is: checks the inputs and loops over a batch."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from thor_trt import contracts
from thor_trt.bundle import Manifest
from thor_trt.errors import Error
from thor_trt.runtime.torch_backends import LoadedGraph

_REQUIRED = ("hidden_states", "timestep", "encoder_hidden_states")


class WanTransformer:
    def __init__(self, graph: LoadedGraph, manifest: Manifest) -> None:
        self._graph = graph
        self._patch: list[int] = manifest["config"]["patch"]
        self._per_frame_timestep: bool = manifest["config"]["per_frame_timestep"]
        self._sparsity: float = manifest["options"]["sparsity"]
        self._tiled: bool = manifest["options"]["attention"] == "vsa"

    def __call__(self, **inputs: Any) -> dict[str, np.ndarray]:
        """{"sample": FP32 [B, C, frames, height, width]}; docs/runtime.md lists the inputs."""
        if unknown := inputs.keys() - self._graph.inputs.keys():
            raise Error(
                f"this part has no input {min(unknown)!r}; "
                f"it takes {', '.join(self._graph.inputs)}."
            )
        if missing := [name for name in _REQUIRED if inputs.get(name) is None]:
            raise Error(f"this part also needs {' and '.join(missing)}.")
        latents, timestep, text = (self._cast(name, inputs[name]) for name in _REQUIRED)
        self._check_shape("hidden_states", latents)
        self._check_shape("encoder_hidden_states", text)
        batch, grid = len(latents), self._grid(latents)
        if len(text) != batch:
            raise Error(
                f"hidden_states has a batch of {batch} and encoder_hidden_states of {len(text)}; "
                "give one text for each latent."
            )
        timestep = self._timesteps(timestep, batch, grid)
        shared = {}
        if "kept_blocks" in self._graph.inputs:
            shared["kept_blocks"] = self._kept_blocks(inputs.get("kept_blocks"), grid)

        samples = []
        for entry in zip(latents.split(1), timestep.split(1), text.split(1), strict=True):
            outputs = self._graph.run(dict(zip(_REQUIRED, entry, strict=True)) | shared)
            samples.append(outputs["sample"].cpu())
        return {"sample": torch.cat(samples).float().numpy()}

    def _cast(self, name: str, value: Any) -> Tensor:
        return _as_tensor(name, value).to(self._graph.device, self._graph.inputs[name].dtype)

    def _check_shape(self, name: str, x: Tensor) -> None:
        expected = ("batch", *self._graph.inputs[name].shape[1:])
        fits = x.ndim == len(expected) and all(
            size > 0 if isinstance(wanted, str) else size == wanted
            for size, wanted in zip(x.shape, expected, strict=True)
        )
        if not fits:
            raise Error(
                f"{name} has the shape {list(x.shape)}; "
                f"give [{', '.join(map(str, expected))}], with no size of 0."
            )

    def _grid(self, latents: Tensor) -> list[int]:
        sizes = list(zip(latents.shape[2:], self._patch, strict=True))
        if any(size % patch for size, patch in sizes):
            raise Error(
                f"hidden_states has the frames, height and width {list(latents.shape[2:])}; "
                f"they must be multiples of the patch, {self._patch}."
            )
        return [size // patch for size, patch in sizes]

    def _timesteps(self, timestep: Tensor, batch: int, grid: list[int]) -> Tensor:
        """[batch], or [batch, frames] for a model with a timestep per frame."""
        frames, tokens = grid[0], math.prod(grid)
        widths = (1, frames, tokens) if self._per_frame_timestep else (1,)
        rows = timestep.reshape(-1, 1) if timestep.ndim < 2 else timestep
        if rows.ndim != 2 or rows.shape[0] not in (1, batch) or rows.shape[1] not in widths:
            wider = f", [{batch}, {frames}] or [{batch}, {tokens}]" if len(widths) > 1 else ""
            raise Error(
                f"timestep has the shape {list(timestep.shape)}; give a number or [{batch}]{wider}."
            )
        if not self._per_frame_timestep:
            return rows[:, 0].expand(batch)
        by_frame = rows.expand(batch, max(frames, rows.shape[1])).reshape(batch, frames, -1)
        if (by_frame != by_frame[..., :1]).any():
            raise Error(
                "timestep differs between the tokens of one frame, and this graph takes one "
                "timestep per frame. Give all the tokens of a frame the same one."
            )
        return by_frame[..., 0]

    def _kept_blocks(self, given: Any, grid: list[int]) -> Tensor:
        tokens = math.prod(grid)
        if given is None and self._tiled:
            given = contracts.kept_tiles(grid, self._sparsity)
        elif given is None:
            given = contracts.kept_blocks(tokens, self._sparsity)
        count = _as_tensor("kept_blocks", given)
        if count.numel() != 1 or count.is_floating_point():
            raise Error("kept_blocks must be one integer: a count of key blocks, or 0 for all.")
        clamped = min(max(int(count), 0), tokens)  # So that it fits INT32.
        return torch.tensor([clamped], dtype=torch.int32, device=self._graph.device)


def _as_tensor(name: str, value: Any) -> Tensor:
    try:
        if isinstance(value, Tensor):
            tensor = value.detach()
        elif hasattr(value, "__dlpack__") and not isinstance(value, np.ndarray):
            tensor = torch.from_dlpack(value)
        else:
            # A copy, since torch takes no negative strides, byte orders or ml_dtypes floats.
            array = np.asarray(value)
            dtype = np.int64 if array.dtype.kind in "iu" else np.float32
            tensor = torch.from_numpy(array.astype(dtype, order="C", casting="same_kind"))
    except (BufferError, RuntimeError, TypeError, ValueError) as error:
        raise Error(f"{name} must be a NumPy array or DLPack tensor of numbers: {error}") from None
    if tensor.is_complex():
        raise Error(f"{name} is complex; give real numbers.")
    return tensor
