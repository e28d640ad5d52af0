"""Each limit in a Python contract is where the library starts to refuse."""

import dataclasses

import pytest

from docs.contract_notes import matrix_of, read_notes
from docs.plugin_reference import variants
from tests.properties.test_shapes import node_of, views
from thor_trt import Error, contracts


def letters(op, size):
    """Values for the docstring's letters: small ones, but for `size`, and those that follow."""
    sizes = dict.fromkeys(("B", "F", "H", "G", "T", "rows", "tokens", "L"), 1)
    sizes |= dict.fromkeys("CKNIJ", 64) | {"R": 6, "E": 32} | dataclasses.asdict(op) | size
    tokens = 4 * size["tiles"] if "tiles" in size else sizes["rows"] * sizes["tokens"]
    sizes |= {"W": tokens, "S": tokens, "P": -(-tokens // 128) * 128, "D": sizes["C"]}
    inner = 128 * sizes.get("heads", 1)
    if hasattr(op, "has_slots"):
        sizes["N"] = sizes["B"]
    match op:
        case contracts.GatedDeltaNet():
            sizes |= {"W": op.conv_width, "C": 2 * op.conv_width, "G": 2 * op.value_heads}
        case contracts.SampleTokens() | contracts.DraftTokens():
            sizes |= {"L": 4, "V": 9} | size
        case contracts.ProjectedAttention():
            sizes["D"] = 3 * inner if op.mode == "self" else sizes["C"]
        case contracts.Vsa64Tile() | contracts.VsaAttention():
            sizes |= {"C": inner, "L": 64 if "tokens" in size else 64 * -(-tokens // 4)}
        case contracts.VideoConv() | contracts.VideoActivation():
            sizes |= {"W": size.get("W", 1)}
            sizes |= dict(zip("TUV", op.sums_shape([sizes[x] for x in "FHW"]), strict=False))
            if isinstance(op, contracts.VideoConv):
                sizes |= dict(zip("KGP", op.weight_shape(sizes["C"]), strict=False), Q=op.phases)
        case _ if "tokens" in op.limits():
            sizes |= dict.fromkeys("CD", 2 * inner)
    return sizes


def library_takes(op, name, value):
    if hasattr(op, name):
        op = dataclasses.replace(op, **{name: value})
    if isinstance(op, contracts.QkNormRope):
        op = dataclasses.replace(op, key_offset=128 * op.heads)
    sizes, stated, shapes = letters(op, {name: value}), read_notes(type(op)).inputs, {}
    for port in op.inputs():
        axes = stated[port if port in stated else matrix_of(port)].shape.replace("...", "F, H, W")
        shape = [int(eval(axis, dict(sizes))) for axis in axes.split(", ")]
        if port.endswith("global_scales"):
            shape = [1]
        elif port.endswith("block_scales"):
            shape = [-(-shape[0] // 128) * 128, shape[1] // 16]
        elif port.removesuffix("weight") + "block_scales" in op.inputs():
            shape[1] //= 2
        shapes[port] = shape
    try:
        node_of(op).outputs(views(op, shapes))
    except Error as error:
        return str(error)
    return True


@pytest.mark.parametrize("op_type", contracts.OPS.values(), ids=contracts.OPS)
def test_the_library_agrees_at_each_boundary(op_type):
    # One variant for each set of limits and of ports' sources.
    ops = {(str(op.limits()), getattr(op, "mode", "")): op for op in reversed(variants(op_type))}
    for op in ops.values():
        for name, limit in op.limits().items():
            sizes = [limit.most, limit.most + limit.step]
            if limit.step > 1:
                sizes += [limit.most - limit.step, limit.most - limit.step // 2]
            for size in sizes:
                answer = library_takes(op, name, size)
                assert (answer is True) == limit.takes(size), (op, name, size, answer)
