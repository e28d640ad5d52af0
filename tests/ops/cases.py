"""Seeded inputs for each op. A case is `(op, inputs)`, the inputs in the contract's order."""

import math

import torch

from thor_trt import formats
from thor_trt.contracts import HEAD_WIDTH, FusedLinear, Nvfp4SplitNFfn, SparseAttention
from thor_trt.definitions.matmul import decode_weight


def normal(seed, device):
    generator = torch.Generator(device).manual_seed(seed)
    return lambda *shape: torch.randn(shape, generator=generator, device=device)


def named(op, inputs):
    return dict(zip(op.inputs(), inputs, strict=True))


def ordered(op, tensors):
    ports = op.inputs().items()
    return op, [tensors[name].to(getattr(torch, dtype)).contiguous() for name, dtype in ports]


def layer(randn, weight_format, outputs, inputs, parts=1, prefix=""):
    """The tensors of one layer, whose `parts` runs of rows differ in size."""
    weight = randn(parts, outputs // parts, inputs) / math.sqrt(inputs)
    weight *= torch.linspace(1, 2, parts, device=weight.device).view(-1, 1, 1)
    tensors = {"weight": weight.flatten(0, 1), "bias": randn(outputs) / 4}
    if weight_format != "bf16":
        largest = formats.E4M3_MAX * (formats.E2M1_MAX if weight_format == "nvfp4" else 1)
        tensors["global_scales"] = scales = weight.abs().amax((1, 2)) / largest
        units = (weight / scales.view(-1, 1, 1)).flatten(0, 1)
        if weight_format == "nvfp4":
            tensors["weight"], tensors["block_scales"] = formats.encode_nvfp4(units)
        else:
            tensors["weight"] = units.clamp(-448, 448).to(torch.float8_e4m3fn).view(torch.int8)
    return {prefix + name: tensor for name, tensor in tensors.items()}


def modulation(randn, shape, width, per_frame=False, rows=6):
    groups = shape[1] if per_frame else 1
    table = randn(1, 6, width) / 4
    table[:, 2::3] += 1  # Gates near zero would hide the product.
    return {"modulation_table": table, "modulation": randn(shape[0], groups, rows, width) / 4}


def linear_case(
    shape=(1, 9),
    inputs=256,
    outputs=256,
    *,
    parts=1,
    per_frame=False,
    modulation_rows=6,
    seed=0,
    device="cpu",
    **attributes,
):
    """`shape` is that of x without its features."""
    op, randn = FusedLinear(**attributes), normal(seed, device)
    width = inputs if op.norm == "modulated" else outputs
    tensors = {
        "x": randn(*shape, inputs) + 0.25,
        **layer(randn, op.weight_format, outputs, inputs, parts),
        "norm_weight": 1 + randn(inputs) / 4,
        "norm_bias": randn(inputs) / 4,
        "input_bound": torch.tensor([3.5], device=device),
        **modulation(randn, shape, width, per_frame, modulation_rows),
    }
    if "residual" in op.inputs():
        tensors["residual"] = randn(*shape, outputs) / 2
    return ordered(op, tensors)


def ffn_case(
    shape=(1, 9), width=256, hidden=512, *, per_frame=False, seed=0, device="cpu", **attributes
):
    op, randn = Nvfp4SplitNFfn(**attributes), normal(seed, device)
    tensors = {
        "x": randn(*shape, width) / 2 + 0.125,
        **layer(randn, "nvfp4", hidden, width, prefix="up_"),
        **layer(randn, "nvfp4", width, hidden, prefix="down_"),
        **modulation(randn, shape, width, per_frame),
        "input_bound": torch.tensor([3.5], device=device),
    }
    row_norms = decode_weight(tensors, "nvfp4", "exact", "up_").norm(dim=1)
    tensors["hidden_bound"] = torch.stack((row_norms.max(), tensors["up_bias"].abs().max()))
    return ordered(op, tensors)


def attention_case(
    shape=(1, 2, 3, 5), heads=2, *, kept=0, context_tokens=None, seed=0, device="cpu", **attributes
):
    """Self-attention over fused QKV, or cross-attention if `context_tokens` is given."""
    width, randn = heads * HEAD_WIDTH, normal(seed, device)
    tensors = {
        "query_gain": 1 + randn(width) / 4,
        "key_gain": 1 + randn(width) / 4,
        "kept_blocks": torch.tensor([kept], device=device),
    }
    if context_tokens is None:
        op = SparseAttention(heads, key_offset=width, value_offset=2 * width, **attributes)
        tensors["x"] = randn(*shape, 3 * width)
    else:
        op = SparseAttention(heads, "cross", value_offset=width, **attributes)
        tensors["x"] = randn(*shape, width)
        tensors["context"] = randn(shape[0], context_tokens, 2 * width)
    return ordered(op, tensors)
