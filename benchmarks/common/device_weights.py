"""Random weights for a plan, made on the GPU, for models too large to export just to time them."""

from __future__ import annotations

import math

import torch
from onnx import TensorProto
from torch import Tensor

from export.surgery.plan import Copied, Plan
from tests.plugins.ops import cases
from thor_trt.definitions.matmul import decode_weight

_DTYPES = {TensorProto.BFLOAT16: torch.bfloat16, TensorProto.FLOAT: torch.float32}


def random_weights(plan: Plan, device: str = "cuda") -> dict[str, Tensor]:
    randn = cases.normal(0, device)
    initializers = {tensor.name: tensor for tensor in plan.model.graph.initializer}
    weights = {}
    for recipe in plan.recipes:
        if isinstance(recipe, Copied):
            tensor = initializers[recipe.initializer]
            is_gain = "norm" in recipe.keys[0] and recipe.keys[0].endswith("weight")
            spread = 1 / math.sqrt(tensor.dims[-1]) if len(tensor.dims) == 2 else 0.1
            weights[tensor.name] = (randn(*tensor.dims) * spread + is_gain).to(
                _DTYPES[tensor.data_type]
            )
            continue
        rows, row_bytes = initializers[recipe.weight].dims
        columns = row_bytes * (2 if recipe.weight_format == "nvfp4" else 1)
        layer = cases.layer(randn, recipe.weight_format, rows, columns, len(recipe.keys))
        weights[recipe.weight] = layer["weight"]
        weights[recipe.global_scales] = layer["global_scales"]
        if recipe.block_scales:
            weights[recipe.block_scales] = layer["block_scales"]
        if recipe.hidden_bound:
            row_norm = decode_weight(layer, recipe.weight_format, "exact").norm(dim=1).max()
            weights[recipe.hidden_bound] = torch.stack((row_norm, torch.ones_like(row_norm)))
    return weights
