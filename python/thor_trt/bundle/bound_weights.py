"""What goes into an engine, and which weights may stay in the bundle and be bound at load time."""

from __future__ import annotations

import hashlib
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import onnx

from thor_trt import contracts
from thor_trt.bundle import adjustable
from thor_trt.bundle.element_types import widen_for_tensorrt
from thor_trt.bundle.manifest import Binding, stays_inside
from thor_trt.bundle.onnx_files import damaged, external_weights, read_model, shared_weights

# Set by the self-test: plugin weights stay outside the engine however few they are.
BIND_VARIABLE = "THOR_TRT_INTERNAL_BIND_WEIGHTS"
_CHUNK_BYTES = 1 << 26


def bindings(model: onnx.ModelProto) -> dict[str, Binding]:
    """The external weights that plugins alone read, which TensorRT could only pass on unchanged.

    Also those that parts share, of which each engine would otherwise hold a copy.
    """
    nodes = model.graph.node
    own = {name for node in nodes if node.domain == contracts.DOMAIN for name in node.input}
    own -= {name for node in nodes if node.domain != contracts.DOMAIN for name in node.input}
    own |= shared_weights(model)
    return {name: place for name, place in external_weights(model).items() if name in own}


def engine_model(path: Path, *, embed_weights: bool, adjusts: bool = True) -> onnx.ModelProto:
    """The graph that TensorRT parses: the bundle's, with bound and adjustable weights as inputs."""
    model = read_model(path)
    try:
        widen_for_tensorrt(model)
    except onnx.shape_inference.InferenceError as error:
        raise damaged(path, error) from None
    initializers = model.graph.initializer
    if not adjusts:
        for tensor in initializers:
            tensor.ClearField("metadata_props")
    bound = {*({} if embed_weights else bindings(model)), *adjustable.most_rows(initializers)}
    model.graph.input.extend(adjustable.as_input(x) for x in initializers if x.name in bound)
    for index in reversed(range(len(initializers))):
        if initializers[index].name in bound:
            del initializers[index]
    return model


def content_hash(path: Path, *, embed_weights: bool, adjusts: bool = True) -> str:
    """Of the graph and of the weights that its engine holds, wherever in their file those lie."""
    model = engine_model(path, embed_weights=embed_weights, adjusts=adjusts)
    digest = hashlib.sha256()
    for weight in external_weights(model).values():
        for chunk in read_chunks(path, weight):
            digest.update(chunk)
    for tensor in model.graph.initializer:
        tensor.ClearField("external_data")
    digest.update(model.SerializeToString(deterministic=True))
    return digest.hexdigest()


def adjustable_values(model: onnx.ModelProto, path: Path) -> Iterator[tuple[str, np.ndarray]]:
    """What the model at `path` stores for each."""
    names, stored = adjustable.most_rows(model.graph.initializer), external_weights(model)
    for tensor in (x for x in model.graph.initializer if x.name in names):
        if weight := stored.get(tensor.name):
            data = b"".join(read_chunks(path, weight))
            yield tensor.name, np.frombuffer(data, weight["dtype"]).reshape(weight["shape"])
        else:
            yield tensor.name, onnx.numpy_helper.to_array(tensor)


def read_chunks(onnx_path: Path, weight: Binding) -> Iterator[bytes]:
    if not stays_inside(weight["file"]):
        raise damaged(onnx_path, "a weight points outside the bundle")
    try:
        with (onnx_path.parent / weight["file"]).open("rb") as file:
            file.seek(weight["offset"])
            for start in range(0, weight["bytes"], _CHUNK_BYTES):
                size = min(_CHUNK_BYTES, weight["bytes"] - start)
                if len(chunk := file.read(size)) != size:
                    raise damaged(onnx_path, f"a weight lies beyond the end of {weight['file']}")
                yield chunk
    except OSError as error:
        raise damaged(onnx_path, error) from None
