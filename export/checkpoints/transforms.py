"""What OFT, BOFT and GLoRA add to the weights, as the tool whose keys they have computes it."""

from __future__ import annotations

import torch
from torch import Tensor

from thor_trt.adapters.lora_keys import Cayley
from thor_trt.adapters.transform_keys import GLORA_HALVES, oft_block_size

Parts = dict[str, Tensor]  # By their roles.


def comfyui_rotation(weight: Tensor, parts: Parts, limit: float, strength: float) -> Tensor:
    """It turns the outputs. ComfyUI applies the strength here, and again to the difference."""
    skew = parts["oft_blocks"] - parts["oft_blocks"].mT
    if 0 < limit < skew.norm():
        skew *= limit / skew.norm()
    blocks = torch.eye(skew.shape[-1]).lerp(_cayley(skew), strength)
    turned = weight.flatten(1)
    if blocks.ndim == 3:
        turned = _turn(blocks.mT, turned)
    else:
        for stage, turns in enumerate(blocks):
            order = torch.arange(len(weight)).view(-1, 2, 2**stage * turns.shape[-1] // 2)
            turned = _turn_in_order(turns, turned, order.mT.flatten())
    if "rescale" in parts:
        turned *= parts["rescale"].view(-1, 1)
    return turned.view_as(weight) - weight


def comfyui_glora(weight: Tensor, parts: Parts) -> Tensor:
    a1, a2, b1, b2 = (parts[name].flatten(1) for name in GLORA_HALVES)
    flat = weight.flatten(1)
    if (len(b2), b1.shape[1], len(a2)) == (*flat.shape, flat.shape[1]):  # The older order.
        return (flat @ a2 @ a1 + b2 @ b1).view_as(weight)
    return (weight.movedim(1, -1) @ a1 @ a2).movedim(-1, 1) + (b1 @ b2).view_as(weight)


def peft_oft(weight: Tensor, parts: Parts, cayley: Cayley) -> Tensor:
    """It turns the inputs, and stores only what lies above each block's diagonal."""
    count, size = len(parts["oft_R"]), oft_block_size(parts["oft_R"].shape[1])
    upper = torch.zeros(count, size, size)
    upper[:, torch.ones(size, size, dtype=torch.bool).triu(1)] = parts["oft_R"]
    skew = upper - upper.mT
    if cayley.limit is not None:
        skew = skew.renorm(2, 0, cayley.limit / count**0.5)
    if cayley.terms is None:
        blocks = _cayley(-skew)
    else:  # A series in which all but the first and the last power count twice.
        factors = [1, 2][: max(cayley.terms, 1)]
        factors += [2] * max(cayley.terms - 3, 1) + [1] if cayley.terms > 2 else []
        blocks = torch.stack([x * skew.matrix_power(n) for n, x in enumerate(factors)]).sum(0)
    return _turn(blocks, weight.T).T - weight


def peft_boft(weight: Tensor, parts: Parts) -> Tensor:
    turned = weight.T
    for stage, blocks in enumerate(_cayley((parts["boft_R"].mT - parts["boft_R"]) / 2)):
        order = torch.arange(len(turned))
        if stage:
            order = order.view(-1, 2, 2**stage, blocks.shape[-1] // 2).transpose(1, 2).flatten()
        turned = _turn_in_order(blocks, turned, order)
    return turned.T * parts["boft_s"] - weight


def peft_glora(weight: Tensor, parts: Parts) -> Tensor:
    return weight * _glora_term(parts, "A") + _glora_term(parts, "B")


def peft_glora_bias(bias: Tensor, parts: Parts, weight: Tensor) -> Tensor:
    shift = weight @ _glora_term(parts, "C").flatten().expand(weight.shape[1])
    return bias * _glora_term(parts, "D") + _glora_term(parts, "E") + shift


def _glora_term(parts: Parts, name: str) -> Tensor:
    if f"{name}_Xd" in parts:
        return parts[f"{name}_Xd"] @ parts[f"{name}_Xu"]
    return parts.get(f"{name}_X", torch.zeros(1))


def _cayley(skew: Tensor) -> Tensor:
    identity = torch.eye(skew.shape[-1])
    rotations: Tensor = torch.linalg.solve(identity - skew, identity + skew)
    return rotations


def _turn(blocks: Tensor, matrix: Tensor) -> Tensor:
    """The block-diagonal matrix times `matrix`. A lone block repeats."""
    return (blocks @ matrix.unflatten(0, (-1, blocks.shape[-1]))).flatten(0, 1)


def _turn_in_order(blocks: Tensor, matrix: Tensor, order: Tensor) -> Tensor:
    return _turn(blocks, matrix[order])[order.argsort()]
