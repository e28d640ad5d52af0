"""The keys and shapes of adapters whose change depends on the weights: OFT, BOFT and GLoRA."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Literal

from thor_trt.contracts import Shape

# LyCORIS's, which ComfyUI applies, and PEFT's have the same names but other formulas.
Transform = Literal[
    "oft", "boft", "glora", "peft_oft", "peft_boft", "peft_glora", "peft_glora_bias"
]

GLORA_HALVES = ("a1", "a2", "b1", "b2")
TRANSFORM_ROLES = {
    "oft_blocks": r"\.oft_blocks",
    "rescale": r"\.rescale",
    **{name: rf"\.{name}\.weight" for name in GLORA_HALVES},
    "oft_R": r"\.oft_R(\.\w+)?\.weight",
    **{name: rf"\.{name}(\.\w+)?" for name in ("boft_R", "boft_s")},
    **{f"{x}_{y}": rf"\.glora_{x}(\.\w+)?\.{y}" for x in "ABCDE" for y in ("X", "Xd", "Xu")},
}


def transforms_in(shapes: Mapping[str, Shape]) -> dict[Transform, list[str]]:
    """Those that one layer's roles belong to, each with the roles that it reads."""
    in_stages = len(shapes.get("oft_blocks", ())) == 4
    starts: dict[Transform, tuple[str, ...]] = {
        "oft": () if in_stages else ("oft_blocks",),  # ComfyUI applies no `rescale` to it.
        "boft": ("oft_blocks", "rescale") if in_stages else (),
        "glora": GLORA_HALVES,
        "peft_oft": ("oft_R",),
        "peft_boft": ("boft_",),
        "peft_glora": ("A_", "B_"),
        "peft_glora_bias": ("C_", "D_", "E_"),
    }
    found = {kind: [x for x in shapes if x.startswith(start)] for kind, start in starts.items()}
    return {kind: roles for kind, roles in found.items() if roles}


def fits(kind: Transform, shapes: Mapping[str, Shape], weight: Shape) -> bool:
    """Whether the adapter is whole, and made for a layer with such a `weight`."""
    if len(weight) < 2 or not all(x and all(x) for x in shapes.values()):
        return False
    rows, columns = weight[:2]
    if kind in ("oft", "boft"):
        blocks = (1,) * (kind == "oft") + shapes["oft_blocks"]
        scales = shapes.get("rescale", (rows,))
        return _turns(blocks, rows) and scales[0] == math.prod(scales) == rows
    if kind == "glora":
        return glora_rank(shapes, weight) is not None
    if len(weight) != 2:
        return False
    if kind == "peft_oft":
        count, size = shapes["oft_R"][0], oft_block_size(shapes["oft_R"][-1])
        is_triangle = shapes["oft_R"][1:] == (size * (size - 1) // 2,)
        return is_triangle and columns % size == 0 and count in (1, columns // size)
    if kind == "peft_boft":
        return _turns(shapes.get("boft_R", ()), columns) and shapes.get("boft_s") == (rows, 1)
    wholes = {"A": weight, "B": weight, "C": (columns, 1), "D": (rows,), "E": (rows,)}
    for name in {role[0] for role in shapes}:
        whole, (single, left, right) = (
            wholes[name],
            (shapes.get(f"{name}_{x}", ()) for x in ("X", "Xd", "Xu")),
        )
        is_pair = len(left) == 2 and left[1:] == right[:1] and left[:1] + right[1:] == whole
        if not is_pair and single not in ((1,), (whole[0], 1)[: len(whole)]):
            return False
    return True


def oft_block_size(above_diagonal: int) -> int:
    return math.isqrt(2 * above_diagonal) + 1


def glora_rank(shapes: Mapping[str, Shape], weight: Shape) -> int | None:
    """Older LyCORIS stores each pair in the other order. None if neither order fits."""
    a1, a2, b1, b2 = ((*x[:1], math.prod(x[1:])) for x in (shapes.get(n, ()) for n in GLORA_HALVES))
    rows, inputs, columns = weight[0], weight[1], math.prod(weight[1:])
    for halves, width in (((a2, a1, b2, b1), columns), ((a1, a2, b1, b2), inputs)):
        rank = halves[1][0]
        if halves == ((width, rank), (rank, width), (rows, rank), (rank, columns)):
            return rank
    return None


def _turns(blocks: Shape, length: int) -> bool:
    """`blocks` is [stages, count, size, size]. Each stage mixes twice as far as the last."""
    if len(blocks) != 4:
        return False
    stages, count, size, other = blocks
    halves = stages == 1 or (size % 2 == 0 and count % 2 ** (stages - 1) == 0)
    return size == other and count * size == length and halves
