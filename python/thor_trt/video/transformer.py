"""A Wan transformer that is called as diffusers' is: checks the inputs and loops over a batch."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from thor_trt.bundle.manifest import Manifest
from thor_trt.errors import Error
from thor_trt.limits import fits_attention
from thor_trt.models.wan import kept_blocks
from thor_trt.runtime.backend import DeviceArray, Graph

_REQUIRED = ("hidden_states", "timestep", "encoder_hidden_states")


class WanTransformer:
    def __init__(self, graph: Graph, manifest: Manifest) -> None:
        self._graph = graph
        self._manifest = manifest
        self._patch: list[int] = manifest["config"]["patch"]
        self._per_frame_timestep: bool = manifest["config"]["per_frame_timestep"]

    def __call__(self, **inputs: Any) -> dict[str, np.ndarray]:
        """{"sample": FP32 [B, C, frames, height, width]}. Inputs: docs/reference/runtime.md."""
        if unknown := inputs.keys() - self._graph.inputs.keys():
            raise Error(
                f"this part has no input {min(unknown)!r}; "
                f"it takes {', '.join(self._graph.inputs)}."
            )
        if missing := [name for name in _REQUIRED if inputs.get(name) is None]:
            raise Error(f"this part also needs {' and '.join(missing)}.")
        latents, timestep, text = (self._upload(name, inputs[name]) for name in _REQUIRED)
        self._check_shape("hidden_states", latents.shape)
        self._check_shape("encoder_hidden_states", text.shape)
        batch, grid = latents.shape[0], self._grid(latents.shape)
        if text.shape[0] != batch:
            raise Error(
                f"hidden_states has a batch of {batch} and encoder_hidden_states of "
                f"{text.shape[0]}; give one text for each latent."
            )
        batched: list[Any] = [latents, self._timesteps(timestep.numpy(), batch, grid), text]
        shared = {}
        if "kept_blocks" in self._graph.inputs:
            shared["kept_blocks"] = [self._kept_blocks(inputs.get("kept_blocks"), grid)]

        samples = []
        for index in range(batch):
            entry = {name: x[index : index + 1] for name, x in zip(_REQUIRED, batched, strict=True)}
            samples.append(self._graph.run(entry | shared)["sample"].numpy().astype(np.float32))
        return {"sample": np.concatenate(samples)}

    def _upload(self, name: str, value: Any) -> DeviceArray:
        return self._graph.backend.upload(value, self._graph.inputs[name].dtype, name=name)

    def _check_shape(self, name: str, shape: Sequence[int]) -> None:
        expected = ("batch", *self._graph.inputs[name].shape[1:])
        fits = len(shape) == len(expected) and all(
            size > 0 if isinstance(wanted, str) else size == wanted
            for size, wanted in zip(shape, expected, strict=True)
        )
        if not fits:
            raise Error(
                f"{name} has the shape {list(shape)}; "
                f"give [{', '.join(map(str, expected))}], with no size of 0."
            )

    def _grid(self, shape: Sequence[int]) -> list[int]:
        sizes = list(zip(shape[2:], self._patch, strict=True))
        if any(size % patch for size, patch in sizes):
            raise Error(
                f"hidden_states has the frames, height and width {list(shape[2:])}; "
                f"they must be multiples of the patch, {self._patch}."
            )
        grid = [size // patch for size, patch in sizes]
        if not fits_attention(grid, tiled=self._manifest["options"]["attention"] == "vsa"):
            raise Error(
                f"hidden_states has the frames, height and width {list(shape[2:])}, which is too "
                "large for attention. docs/reference/limits.md gives the largest."
            )
        return grid

    def _timesteps(self, timestep: np.ndarray, batch: int, grid: list[int]) -> np.ndarray:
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
            return np.broadcast_to(rows[:, 0], batch)
        whole = np.broadcast_to(rows, (batch, max(frames, rows.shape[1])))
        by_frame = whole.reshape(batch, frames, -1)
        if (by_frame != by_frame[..., :1]).any():
            raise Error(
                "timestep differs between the tokens of one frame, and this graph takes one "
                "timestep per frame. Give all the tokens of a frame the same one."
            )
        return by_frame[..., 0]

    def _kept_blocks(self, given: Any, grid: list[int]) -> int:
        if given is None:
            return kept_blocks(self._manifest, grid, self._manifest["options"]["sparsity"])
        try:
            count = self._graph.backend.upload(given, np.dtype(np.int64)).numpy().item()
        except (Error, ValueError):
            raise Error(
                "kept_blocks must be one integer: a count of key blocks, or 0 for all."
            ) from None
        return min(max(count, 0), math.prod(grid))  # So that it fits INT32.
