"""The backends `reference` and `cuda`: one graph runner, with definitions or with kernels."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

import onnx
import torch
from google.protobuf.message import DecodeError
from torch import Tensor

from thor_trt import contracts, definitions
from thor_trt.errors import Error
from thor_trt.runtime.cuda_graphs import CapturedRunner
from thor_trt.runtime.graph_runner import GraphRunner, RunPlugin
from thor_trt.runtime.initializers import read_external
from thor_trt.runtime.standard_ops import TORCH_TYPES


@dataclass(frozen=True)
class Input:
    dtype: torch.dtype
    shape: tuple[int | str, ...]  # A dynamic size has a name.


@dataclass(frozen=True)
class LoadedGraph:
    inputs: dict[str, Input]
    device: str
    run: Callable[[Mapping[str, Tensor]], dict[str, Tensor]]


def read_model(path: Path) -> onnx.ModelProto:
    """Without its external data."""
    try:
        model = onnx.load(path, format="protobuf", load_external_data=False)
    except (OSError, DecodeError) as error:
        raise _damaged(path, error) from None
    if not model.graph.output:
        raise _damaged(path, "it holds no graph")
    return model


def read_weights(model: onnx.ModelProto, path: Path, device: str) -> dict[str, Tensor]:
    """The external data of the model at `path`."""
    try:
        return read_external(model, path.parent, device)
    except torch.OutOfMemoryError:
        raise Error(
            f"the weights of {path} do not fit in the GPU's free memory. "
            "Free some, or export with a smaller --precision."
        ) from None
    except (OSError, KeyError, ValueError, RuntimeError) as error:
        raise _damaged(path, error) from None


def open_graph(path: Path, backend: str) -> LoadedGraph:
    run_plugin: RunPlugin
    if backend == "cuda":
        from thor_trt import native

        device, run_plugin = "cuda", native.run
    else:
        device, run_plugin = "cpu", definitions.run
    model = read_model(path)
    runner = GraphRunner(model, read_weights(model, path, device), run_plugin, device)
    inputs = {value.name: _describe(value.type.tensor_type) for value in model.graph.input}
    # A graph without plugins uploads the indices of its RoPE as it runs, which a capture forbids.
    capture = backend == "cuda" and any(n.domain == contracts.DOMAIN for n in model.graph.node)
    return LoadedGraph(inputs, device, CapturedRunner(runner) if capture else runner)


def _describe(tensor: onnx.TypeProto.Tensor) -> Input:
    shape = tuple(size.dim_param or size.dim_value for size in tensor.shape.dim)
    return Input(TORCH_TYPES[tensor.elem_type], shape)


def _damaged(path: Path, cause: object) -> Error:
    return Error(f"{path} is damaged: {cause}. Copy the bundle again, or export it again.")
