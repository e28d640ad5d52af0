"""An engine of one plugin node, on the op's sample inputs."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import ml_dtypes  # noqa: F401  It gives NumPy the name bfloat16.
import numpy as np
import onnx
from onnx import helper, numpy_helper

from thor_trt import contracts
from thor_trt.errors import Error
from thor_trt.kernels import child
from thor_trt.kernels.node import CheckedNode, HostTensor
from thor_trt.runtime.trt import installation, network, trial


def _sample(node: CheckedNode) -> dict[str, np.ndarray]:
    return {
        port: np.frombuffer(tensor.data, tensor.dtype).reshape(tensor.shape)
        for port, tensor in zip(node.op.inputs(), node.sample(), strict=True)
    }


def _model(node: CheckedNode, sample: dict[str, np.ndarray]) -> onnx.ModelProto:
    """Quantised weights are constants, as in an engine that embeds them."""

    def value(name: str, dtype: str, shape: contracts.Shape) -> onnx.ValueInfoProto:
        kind = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
        return helper.make_tensor_value_info(name, kind, shape)

    op, ports = node.op, list(sample)
    constants = [port for port in ports[1:] if sample[port].dtype == np.int8]
    shapes = op.output_shapes({port: array.shape for port, array in sample.items()})
    plugin = helper.make_node(
        node.name,
        ports,
        list(op.outputs()),
        name=node.name,
        domain=contracts.DOMAIN,
        plugin_version=contracts.PLUGIN_VERSION,
        plugin_namespace=contracts.DOMAIN,
        **dataclasses.asdict(op),
    )
    graph = helper.make_graph(
        [plugin],
        node.name,
        [value(x, sample[x].dtype.name, sample[x].shape) for x in ports if x not in constants],
        list(map(value, op.outputs(), op.outputs().values(), shapes)),
        [numpy_helper.from_array(sample[port], port) for port in constants],
    )
    opsets = [helper.make_opsetid("", 22), helper.make_opsetid(contracts.DOMAIN, 1)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=10)


def build(node: CheckedNode, path: Path) -> str:
    model = _model(node, _sample(node))
    parsed = network.parse(installation.import_tensorrt(), model, path.with_suffix(".onnx"))
    builder = parsed.builder
    plan = builder.build_serialized_network(parsed.network, parsed.config)
    if plan is None:
        raise Error("TensorRT's builder refused the node; its messages are above")
    path.write_bytes(plan)
    return "built"


def run(node: CheckedNode, path: Path) -> str:
    """Loads what `build` wrote in another process, and compares it with `portable`."""
    trt = installation.import_tensorrt()
    installation.load_plugins(trt)
    sample = _sample(node)
    outputs = trial.run_engine(trt, path, _model(node, sample), sample)
    actual = [HostTensor(x.dtype.name, x.shape, bytearray(x.tobytes())) for x in outputs.values()]
    error = node.compare(node.best_tactic(), actual, node.run_sample(node.tactics[-1]))
    return f"built, saved, reloaded and run, error {error:.4f}"


def _check(node: CheckedNode, action: str, subject: str) -> Iterator[dict[str, Any]]:
    step = {"build": build, "run": run}[action]
    yield {"passed": True, "detail": step(node, Path(subject))}


if __name__ == "__main__":
    child.serve(_check)
