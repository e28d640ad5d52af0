"""Streams a checkpoint through a plan's recipes into an ONNX file and its external data."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

import numpy as np
import onnx
import torch
from torch import Tensor

from export.checkpoints.weights import Weights
from export.rounding import quantise
from export.rounding.matrices import Rounding, blaming
from export.surgery.plan import Copied, Plan, Quantised, Recipe
from thor_trt import formats
from thor_trt.bundle.bound_weights import bindings
from thor_trt.bundle.manifest import PartFiles
from thor_trt.bundle.onnx_files import external_weights, read_model, shared_weights
from thor_trt.errors import Error, abridge

ALIGNMENT = 256

_COPY_ELEMENTS = 1 << 22
_BATCH_BYTES = 1 << 23
_TORCH_TYPES: dict[int, torch.dtype] = {
    onnx.TensorProto.BFLOAT16: torch.bfloat16,
    onnx.TensorProto.FLOAT: torch.float32,
    onnx.TensorProto.INT8: torch.int8,
}

Initializers = dict[str, onnx.TensorProto]
# An initializer's name and its next bytes. Its pieces come together, and in order.
Pieces = Iterator[tuple[str, Tensor]]


def write_part(
    folder: Path,
    name: str,
    plan: Plan,
    weights: Weights,
    advance: Callable[[int], object],
    rounding: Rounding | None = None,
) -> PartFiles:
    """Memory holds a matrix or two at a time. `advance` is told how many more weights are done."""
    _check_nothing_is_dropped(name, plan, weights)
    files = PartFiles(onnx=f"{name}.onnx", data=f"{name}.onnx.data")
    model = onnx.ModelProto()
    model.CopyFrom(plan.model)
    initializers = {tensor.name: tensor for tensor in model.graph.initializer}
    extents: dict[str, tuple[int, int]] = {}
    done: set[str] = set()
    end = 0
    with (folder / files["data"]).open("wb") as file, _writing_behind(file) as write:
        for recipe in plan.recipes:
            for target, piece in _pieces(
                recipe, weights, initializers, name, rounding or Rounding()
            ):
                if target not in extents:
                    end += write(memoryview(bytes(-end % ALIGNMENT)))
                offset = extents[target][0] if target in extents else end
                end += write(piece.reshape(-1).view(torch.uint8).numpy().data)
                extents[target] = offset, end - offset
            advance(sum(math.prod(weights.shapes[key]) for key in set(recipe.keys) - done))
            done.update(recipe.keys)
    for target, (offset, length) in extents.items():
        point_at(initializers[target], files["data"], offset, length)
    (folder / files["onnx"]).write_bytes(model.SerializeToString())
    files["bindings"] = bindings(model)
    return files


def borrow_shared(plan: Plan, lender: Path) -> Plan:
    """`plan`, with its shared weights left where the part at `lender` stores them."""
    model, places = onnx.ModelProto(), external_weights(read_model(lender))
    model.CopyFrom(plan.model)
    shared = shared_weights(model)
    for tensor in model.graph.initializer:
        if tensor.name in shared:
            place = places[tensor.name]
            point_at(tensor, place["file"], place["offset"], place["bytes"])
    names = (x.initializer if isinstance(x, Copied) else x.weight for x in plan.recipes)
    own = (recipe for name, recipe in zip(names, plan.recipes, strict=True) if name not in shared)
    return Plan(model, tuple(own))


@contextmanager
def _writing_behind(file: BinaryIO) -> Iterator[Callable[[memoryview], int]]:
    """Gives a `write` that leaves the work to a thread, so that reading goes on meanwhile."""
    batch: list[memoryview] = []
    size, writing = 0, None

    def write(data: memoryview) -> int:
        nonlocal batch, size, writing
        batch.append(data)
        size += len(data)
        if size >= _BATCH_BYTES:
            if writing:
                writing.result()
            writing, batch, size = thread.submit(file.writelines, batch), [], 0
        return len(data)

    with ThreadPoolExecutor(1) as thread:
        yield write
        if writing:
            writing.result()
        file.writelines(batch)


def _check_nothing_is_dropped(name: str, plan: Plan, weights: Weights) -> None:
    used = {key for recipe in plan.recipes for key in recipe.keys}
    if unused := sorted(weights.shapes.keys() - used):
        raise Error(
            f"the graph of {name} does not use {abridge(unused)}, so it is not the checkpoint's "
            "model. Install the releases that constraints.txt names."
        )


def _pieces(
    recipe: Recipe, weights: Weights, initializers: Initializers, part: str, rounding: Rounding
) -> Pieces:
    if isinstance(recipe, Copied):
        dtype = _TORCH_TYPES[initializers[recipe.initializer].data_type]
        return _copy(recipe, weights, dtype, part)
    return _quantise(recipe, weights, part, rounding)


def _copy(recipe: Copied, weights: Weights, dtype: torch.dtype, part: str) -> Pieces:
    for key in recipe.keys:
        rows, *row_shape = weights.shapes[key]
        step = rows if recipe.arrange else max(1, _COPY_ELEMENTS // math.prod(row_shape))
        for first in range(0, rows, step):
            piece = weights.tensor(key, slice(first, first + step))
            piece = (recipe.arrange(piece.float()) if recipe.arrange else piece).to(dtype)
            with blaming(part, key):
                quantise.largest_magnitude(piece)
            yield recipe.initializer, piece


def _quantise(recipe: Quantised, weights: Weights, part: str, rounding: Rounding) -> Pieces:
    # Not lists of tensors: each small one would pin a matrix's freed memory in the heap.
    global_scales, block_scales, row_norms = bytearray(), bytearray(), []
    for key in recipe.keys:
        matrix = rounding.matrix(weights, key, recipe.weight_format, part)
        yield recipe.weight, matrix.codes
        count = len(matrix.codes) if recipe.per_row else 1
        scales = np.full(count, matrix.global_scale, np.float32)
        scales = scales if matrix.row_scales is None else scales * matrix.row_scales.numpy()
        global_scales += scales.tobytes()
        if matrix.block_scales is not None:
            block_scales += matrix.block_scales.numpy().tobytes()
        if recipe.hidden_bound:
            row_norms.append(quantise.largest_row_norm(matrix))
    yield recipe.global_scales, torch.frombuffer(global_scales, dtype=torch.float32)
    if recipe.block_scales:
        columns = weights.shapes[recipe.keys[0]][1] // formats.NVFP4_BLOCK
        joined = torch.frombuffer(block_scales, dtype=torch.int8).view(-1, columns)
        yield recipe.block_scales, formats.swizzle_scales(joined)
    if recipe.hidden_bound:
        assert recipe.bias_key is not None
        with blaming(part, recipe.bias_key):
            bias = quantise.largest_magnitude(weights.tensor(recipe.bias_key).bfloat16())
        yield recipe.hidden_bound, torch.tensor([max(row_norms), bias], dtype=torch.float32)


def point_at(tensor: onnx.TensorProto, location: str, offset: int, length: int) -> None:
    expected = math.prod(tensor.dims) * _TORCH_TYPES[tensor.data_type].itemsize
    if length != expected:
        raise RuntimeError(f"the recipe of {tensor.name} gave {length} bytes, not {expected}")
    tensor.ClearField("raw_data")
    tensor.ClearField("external_data")
    tensor.data_location = onnx.TensorProto.EXTERNAL
    for key, value in {"location": location, "offset": offset, "length": length}.items():
        tensor.external_data.add(key=key, value=str(value))
