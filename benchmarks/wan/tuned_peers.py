"""A14B's layers as stock PyTorch runs them fastest, with random weights.

FP8 scales, the block mask and the text's keys and values are given to the peer for free.
"""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention.flex_attention import flex_attention

from benchmarks.common.timing import randn
from benchmarks.wan.wan_sizes import HEADS, HIDDEN, TEXT_TOKENS, WIDTH, random_block_mask
from thor_trt.contracts import HEAD_WIDTH, KEY_BLOCK
from thor_trt.formats import E4M3_MAX

Layer = Callable[[Tensor], Tensor]

_WEIGHT_SIZE = 1 / 70  # Keeps a layer's output about as large as its input.


def _linear(inputs: int, outputs: int, fp8: bool = True) -> Layer:
    weight, bias = randn(outputs, inputs), randn(outputs) / 10
    if not fp8:
        weight *= _WEIGHT_SIZE
        return lambda x: functional.linear(x.bfloat16(), weight, bias)
    codes, one = weight.to(torch.float8_e4m3fn).T, torch.ones((), device="cuda")
    scale = one * _WEIGHT_SIZE

    def layer(x: Tensor) -> Tensor:
        rows = x.clamp(-E4M3_MAX, E4M3_MAX).to(codes.dtype)
        return torch._scaled_mm(
            rows, codes, one, scale, bias, out_dtype=torch.bfloat16, use_fast_accum=True
        )

    return layer


def _modulated_norm() -> Layer:
    shift, scale = randn(WIDTH) / 10, randn(WIDTH) / 10
    return lambda x: functional.layer_norm(x.float(), (WIDTH,)) * (1 + scale) + shift


def ffn(fp8: bool) -> Layer:
    norm, gate = _modulated_norm(), randn(WIDTH) / 10
    up, down = _linear(WIDTH, HIDDEN, fp8), _linear(HIDDEN, WIDTH, fp8)
    return lambda x: x + gate * down(functional.gelu(up(norm(x)), approximate="tanh"))


def sparse_block(blocks: int, kept: int) -> Layer:
    """In FP8, on whole blocks of 128 tokens. Cross-attention takes the current SDPA backend."""
    tokens, mask = blocks * KEY_BLOCK, random_block_mask(blocks, KEY_BLOCK, kept)
    norm, gate, gain = _modulated_norm(), randn(WIDTH) / 10, 1 + randn(WIDTH) / 10
    angles = randn(tokens, 1, HEAD_WIDTH // 2).float()
    cos, sin = angles.cos(), angles.sin()
    text_k, text_v = (randn(1, HEADS, TEXT_TOKENS, HEAD_WIDTH) for _ in range(2))
    qkv, feed_forward = _linear(WIDTH, 3 * WIDTH), ffn(fp8=True)
    out, cross_q, cross_out = (_linear(WIDTH, WIDTH) for _ in range(3))

    def split(x: Tensor) -> Tensor:
        return x.view(1, tokens, HEADS, HEAD_WIDTH).transpose(1, 2)

    def merge(x: Tensor) -> Tensor:
        return x.transpose(1, 2).reshape(tokens, WIDTH)

    def rope(x: Tensor) -> Tensor:
        a, b = functional.rms_norm(x, (WIDTH,), gain).float().view(tokens, HEADS, -1, 2).unbind(-1)
        return split(torch.stack((a * cos - b * sin, a * sin + b * cos), -1).bfloat16())

    def block(x: Tensor) -> Tensor:
        q, k, v = qkv(norm(x)).split(WIDTH, -1)
        attended = flex_attention(rope(q), rope(k), split(v), block_mask=mask)
        x = x + gate * out(merge(attended))
        q = split(functional.rms_norm(cross_q(norm(x)), (WIDTH,), gain))
        x = x + cross_out(merge(functional.scaled_dot_product_attention(q, text_k, text_v)))
        return feed_forward(x)

    return block
