"""LoRAs on weights that are already quantised, which the bundle stores as low-rank terms.

Merged, a small change would be lost: such weights lie on their format's grid, and round back to it.
"""

from __future__ import annotations

import functools
from dataclasses import replace
from pathlib import Path

import numpy as np
from onnx import numpy_helper

from export.checkpoints.lora import Lora, merged
from export.output.writer import ALIGNMENT, point_at
from export.wan.options import Options
from export.wan.source.part import Part
from export.wan.transformer.precision import choose_layers
from thor_trt.adapters.lora_keys import Change
from thor_trt.bundle.bound_weights import adjustable_values, bindings
from thor_trt.bundle.lora_ports import FACTORS
from thor_trt.bundle.manifest import PartFiles
from thor_trt.bundle.onnx_files import initializer_ports, read_model
from thor_trt.errors import Error
from thor_trt.video.lora_weights import Changes, Layout, Term, total_rank

# Stored and exported formats. NVFP4's codes 1.5, 3 and 6, times a block scale, are FP8 codes too.
_ON_THE_GRID = {("fp8", "fp8"), ("nvfp4", "nvfp4"), ("nvfp4", "fp8")}


def set_aside(part: Part, options: Options) -> Part:
    """The same part, with those changes left out of its weights. It reads only headers."""
    if not (part.loras and part.stored and options.plugins):
        return part
    on_the_grid = frozenset(
        key
        for name, layer in choose_layers(part, options).items()
        if (part.stored.storage(key := f"{name}.weight").weight_format, layer.weight_format)
        in _ON_THE_GRID
    )
    loras = [
        replace(x, unmerged=on_the_grid.intersection(x.keys.changes if x.strength else ()))
        for x in part.loras
    ]
    weights = merged(part.stored, loras).only(part.weights.shapes)
    part = replace(part, weights=weights, loras=tuple(loras))
    stored_bytes(part)  # Refuses what is no such term.
    return part


def stored_bytes(part: Part) -> int:
    shapes = part.weights.shapes
    return sum(2 * total_rank(key, x) * sum(shapes[key]) for key, x in _terms(part).items())


def store(folder: Path, files: PartFiles, part: Part) -> None:
    """Adds the terms to a part that has been written."""
    if not (terms := _terms(part)):
        return
    path = folder / files["onnx"]
    model = read_model(path)  # With the ports for a LoRA.
    stored = dict(adjustable_values(model, path))
    values = Layout(initializer_ports(model.graph)).values(Changes(terms), stored.__getitem__)
    for tensor in (x for x in model.graph.initializer if x.name in values):
        value = values[tensor.name]
        if tensor.name == FACTORS:
            tensor.dims[0] = len(value)
            with (folder / files["data"]).open("ab") as file:
                file.write(bytes(-file.tell() % ALIGNMENT))
                point_at(tensor, files["data"], file.tell(), value.nbytes)
                file.write(value.view(np.uint8).data)
        else:
            tensor.ClearField("external_data")
            tensor.ClearField("data_location")
            tensor.raw_data = numpy_helper.from_array(value).raw_data
    path.write_bytes(model.SerializeToString())
    files["bindings"] = bindings(model)


def _terms(part: Part) -> dict[str, list[Term]]:
    terms: dict[str, list[Term]] = {}
    for lora in part.loras:
        for key, change in ((x, y) for x in sorted(lora.unmerged) for y in lora.keys.changes[x]):
            if change.method != "lora" or change.magnitude:
                raise Error(
                    f"{lora.files.where} changes {key} by more than a plain LoRA's pair, and those "
                    "weights are already quantised, so rounding would undo it. Give --model the "
                    "BF16 checkpoint, or add --precision bf16."
                )
            rank = lora.files.entries[change.matrices[0][1]].shape[0]
            terms.setdefault(key, []).append(Term(rank, functools.partial(_factors, lora, change)))
    return terms


def _factors(lora: Lora, change: Change) -> tuple[np.ndarray, np.ndarray]:
    down, up = lora.factors(change)
    return down.numpy(), up.numpy()
