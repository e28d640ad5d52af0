"""Compares a block's engine with the same kernels launched without TensorRT."""

from __future__ import annotations

import math
from pathlib import Path
from types import ModuleType

import numpy as np
from onnx import numpy_helper

from engines.block import Block
from thor_trt.contracts import GEMV_ROWS
from thor_trt.errors import Error
from thor_trt.runtime.onnx_files import external_weights, ports, read_model
from thor_trt.runtime.shapes import plugin_op
from thor_trt.runtime.trt import baking, trial

# TensorRT may pick other tactics, whose last bits send later 4-bit roundings the other way. The
# tactics have been held closely to `portable` already; what is sought here is wrong wiring.
ERROR_LIMIT = 0.3


def verify(trt: ModuleType, engine: Path, block: Block, onnx_path: Path) -> float:
    """Its error with the real weights and random activations. Raises Error if that is large."""
    arrays = _weights(block, onnx_path)
    activations = _activations(block, arrays)
    expected = trial.run_nodes(block.model, arrays | activations)
    actual = trial.run_engine(trt, engine, block.model, arrays | activations)
    # A node's other outputs are states, of which only a part is written.
    names = [node.output[0] for node in block.model.graph.node if node.output[0] in expected]
    errors = [_error(actual[x], expected[x], list(activations.values())) for x in names]
    if not (worst := float(np.max(errors))) <= ERROR_LIMIT:
        how = f"is off by {worst:.2f} of their result" if math.isfinite(worst) else "is not finite"
        raise Error(f"compared with the same kernels outside TensorRT, its output {how}.")
    return worst


def _weights(block: Block, onnx_path: Path) -> dict[str, np.ndarray]:
    stored = external_weights(read_model(onnx_path))
    arrays = {}
    for name in {name for node in block.model.graph.node for name in node.input} & stored.keys():
        data = b"".join(baking.read_chunks(onnx_path, stored[name]))
        arrays[name] = np.frombuffer(data, stored[name]["dtype"]).reshape(stored[name]["shape"])
    inline = (tensor for tensor in block.model.graph.initializer if tensor.name not in stored)
    return arrays | {tensor.name: numpy_helper.to_array(tensor) for tensor in inline}


def _activations(block: Block, weights: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """At the profile's minimum, unless that is so few tokens that no GEMM would run."""
    graph, profile = block.model.graph, block.profile
    few = math.prod(profile.smallest[graph.node[0].input[0]][:-1]) <= GEMV_ROWS
    shapes = profile.largest if few else profile.smallest
    lengths = {
        name
        for node in graph.node
        for port, name in zip(plugin_op(node).inputs(), node.input, strict=True)
        if port == "lengths"
    }
    tokens, random = shapes[graph.node[0].input[0]][1], np.random.default_rng(0)
    return {
        # Zero is the first position, and asks for dense attention.
        name: np.full(shapes[name], tokens if name in lengths else 0, port.dtype)
        if port.dtype.kind == "i"
        else (random.standard_normal(shapes[name], np.float32) / 4).astype(port.dtype)
        for name, port in ports(graph.input).items()
        if name not in weights
    }


def _error(actual: np.ndarray, expected: np.ndarray, inputs: list[np.ndarray]) -> float:
    """Relative to what the block adds to its input, which would otherwise hide a fault."""
    wanted = expected.astype(np.float32)
    added = [wanted - x.astype(np.float32) for x in inputs if x.shape == wanted.shape]
    size = min(np.linalg.norm(x) for x in (wanted, *added))
    return float(np.linalg.norm(actual.astype(np.float32) - wanted)) / max(float(size), 1e-30)
