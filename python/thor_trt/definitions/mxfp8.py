"""The definitions of `Mxfp8Pack` and `Mxfp8Attention`."""

from __future__ import annotations

from collections.abc import Mapping

from torch import Tensor

from thor_trt import formats
from thor_trt.contracts import HEAD_WIDTH, Mxfp8Attention, Mxfp8Pack
from thor_trt.contracts.mxfp8 import MX_BLOCK, MX_TOKEN_PADDING
from thor_trt.definitions.block_attention import attend, in_blocks, resolve_arithmetic
from thor_trt.definitions.qk_norm_rope import join_heads, split_heads

_SCALES_PER_ROW = HEAD_WIDTH // MX_BLOCK


def _pack(x: Tensor, along_sequence: bool) -> tuple[Tensor, Tensor]:
    """Each 128 tokens of a head are a square with one 128x4 tile of scales. V's is transposed."""
    squares = in_blocks(x.float(), MX_TOKEN_PADDING)
    payload, scales = formats.encode_mxfp8(squares.mT if along_sequence else squares)
    payload = (payload.mT if along_sequence else payload).flatten(2, 3)
    scales = formats.swizzle_scales(scales.reshape(-1, _SCALES_PER_ROW))
    if along_sequence:
        return payload[:, :, : x.shape[2]].contiguous(), scales.view(*x.shape[:2], -1, HEAD_WIDTH)
    return payload, scales.view(*x.shape[:2], -1, _SCALES_PER_ROW)


def unpack(payload: Tensor, scales: Tensor, tokens: int, along_sequence: bool) -> Tensor:
    squares = in_blocks(payload, MX_TOKEN_PADDING)
    tiles = scales.reshape(-1, _SCALES_PER_ROW)
    scales = formats.unswizzle_scales(tiles, *tiles.shape).view(*squares.shape[:-1], -1)
    values = formats.decode_mxfp8(squares.mT if along_sequence else squares, scales)
    return (values.mT if along_sequence else values).flatten(2, 3)[:, :, :tokens]


def mxfp8_pack(
    op: Mxfp8Pack, tensors: Mapping[str, Tensor], arithmetic: str | None
) -> list[Tensor]:
    if op.source == "fused":
        offsets = (op.query_offset, op.key_offset, op.value_offset)
        q, k, v = (split_heads(tensors["x"], offset, op.heads) for offset in offsets)
    else:
        q, k, v = (tensors[name].transpose(1, 2) for name in "qkv")
    return [*_pack(q, False), *_pack(k, False), *_pack(v, True)]


def mxfp8_attention(
    op: Mxfp8Attention, tensors: Mapping[str, Tensor], arithmetic: str | None
) -> list[Tensor]:
    """MXFP8 values are exact in BF16, so only the softmax weights are rounded here."""
    tokens = tensors["value"].shape[2]
    q, k, v = (
        unpack(tensors[name], tensors[f"{name}_scales"], tokens, name == "value")
        for name in ("query", "key", "value")
    )
    return [join_heads(attend(q, k, v, resolve_arithmetic("bf16", arithmetic)), tensors["like"])]
