"""The disk and memory that an export needs, from the headers alone."""

from __future__ import annotations

import math

from export.output.writer import ALIGNMENT
from export.rounding.precision import BYTES_PER_WEIGHT
from export.surgery.graph_builder import BF16
from export.wan import lora_terms
from export.wan.base_parts import base_plans
from export.wan.options import Options
from export.wan.source.models import Source
from export.wan.transformer.precision import choose_layers
from export.wan.vae.fast_source import FastDecoder

_GRAPH_BYTES = 1 << 20  # A part's RoPE tables, and...
_GRAPH_BYTES_PER_BLOCK = 1 << 16  # ...its nodes and padding. Both are generous.
_POINTER_BYTES = 128  # What an initializer needs to find its data. It is generous.


def bundle_bytes(source: Source, options: Options, fast: FastDecoder | None = None) -> int:
    """A close upper bound that needs only the headers, so that it precedes any download."""
    total = float(_base_bytes(source, options.plugins, fast))
    for part in source.parts.values():
        total += _GRAPH_BYTES + _GRAPH_BYTES_PER_BLOCK * part.config["num_layers"]
        total += lora_terms.stored_bytes(part)
        layers = choose_layers(part, options)
        for key, shape in part.weights.shapes.items():
            if layer := layers.get(key.removesuffix(".weight")):
                size = BYTES_PER_WEIGHT[layer.weight_format] + 4 * layer.per_row / shape[1]
            else:
                fp32 = "time_embedder" in key or ("time_proj" in key and options.plugins)
                size = 4 if fp32 or len(shape) != 2 else 2
            total += math.prod(shape) * size
    return math.ceil(total)


def memory_bytes(source: Source) -> int:
    """The largest block matrix in FP32 with its codes and a LoRA's copies, or the stored terms."""
    largest = max(
        math.prod(shape)
        for part in source.parts.values()
        for key, shape in part.weights.shapes.items()
        if key.startswith("blocks.")
    )
    terms = max(map(lora_terms.stored_bytes, source.parts.values()))
    return max(largest * (22 if source.lora_files else 6), terms)


def _base_bytes(source: Source, plugins: bool, fast: FastDecoder | None) -> int:
    """A close upper bound."""
    total = len(source.base.tokenizer) if source.base else 0
    for plan, _ in base_plans(source, plugins, fast).values():
        total += plan.model.ByteSize()
        for tensor in plan.model.graph.initializer:
            if not tensor.raw_data:
                size = math.prod(tensor.dims) * (2 if tensor.data_type == BF16 else 4)
                total += size + ALIGNMENT + _POINTER_BYTES
    return total
