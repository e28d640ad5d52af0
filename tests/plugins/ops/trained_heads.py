"""Attention's inputs with the traits of trained heads, which Gaussian data lacks."""

import math

import torch

from tests.plugins.ops.cases import named, ordered
from thor_trt.contracts import HEAD_WIDTH, QUERY_BLOCK, SparseAttention
from thor_trt.definitions.sparse_attention import project

# The most that `fp8` may be from FP32, relatively.
ERROR_LIMITS = {"gaussian": 0.043, "sharp": 0.047, "outliers": 0.068, "sink": 0.065}
SLOWEST_FRAME_CHANNEL = 42  # RoPE hardly turns it.


def _self_attention(x, gain, kept, **attributes):
    width = len(gain)
    op = SparseAttention(
        width // HEAD_WIDTH, key_offset=width, value_offset=2 * width, **attributes
    )
    kept = torch.tensor([kept], device=x.device)
    return ordered(op, {"x": x, "query_gain": gain, "key_gain": gain, "kept_blocks": kept})


def trained_case(trait, grid, heads, *, kept=0, device="cpu", **attributes):
    """`trait` is a key of `ERROR_LIMITS`."""
    width, random = heads * HEAD_WIDTH, torch.Generator(device).manual_seed(1)
    x = torch.randn(1, *grid, 3 * width, device=device, generator=random)
    q, k, v = x.flatten(0, -2).chunk(3, -1)
    gain = torch.ones(width, device=device)
    if trait == "sharp":  # A few keys take most of the weight.
        gain *= 2
    elif trait == "outliers":  # Keys share an offset, and two channels a head are much larger.
        k += 3 * torch.randn(width, device=device, generator=random)
        gain[torch.randperm(width, device=device, generator=random)[: 2 * heads]] = 8
        gain *= 1.5
    elif trait == "sink":  # Every query gives the first key a large weight, and gets nothing.
        q[:, SLOWEST_FRAME_CHANNEL::HEAD_WIDTH] += 9
        k[0, SLOWEST_FRAME_CHANNEL::HEAD_WIDTH] += 400
        v[0] = 0
        gain *= 1.35
    return _self_attention(x, gain, kept, query_block=QUERY_BLOCK, **attributes)


def error_from_fp32(case, y, queries=slice(None)):
    """Of a dense result, from PyTorch's softmax."""
    q, k, v = project(case[0], named(*case))
    weights = (q[:, :, queries] @ k.mT / math.sqrt(HEAD_WIDTH)).softmax(-1)
    expected = (weights @ v).transpose(1, 2).flatten(2)
    return float((y.flatten(1, -2)[:, queries] - expected).norm() / expected.norm())


def following_case(grid, kept, *, device="cpu", **attributes):
    """One head whose queries attend to their own place in every frame."""
    _, height, width = grid
    x = torch.zeros(1, *grid, 3 * HEAD_WIDTH, device=device)
    # Each eight places share a code, on the channels that RoPE turns by the place alone.
    random = torch.Generator().manual_seed(0)
    codes = torch.randn(height * width // 8, 84, generator=random).repeat_interleave(8, 0)
    x.unflatten(-1, (3, HEAD_WIDTH))[..., :2, -84:] = codes.view(height, width, 1, 84).to(device)
    gain = torch.ones(HEAD_WIDTH, device=device)
    return _self_attention(x, gain, kept, output_blocks=1, **attributes)


def share_of_own_place(blocks, grid, query_block):
    """Of each query's keys at its own place in a frame, how many its choice keeps."""
    frames, places = grid[0], grid[1] * grid[2]
    token = torch.arange(frames * places, device=blocks.device).unsqueeze(1)
    wanted = (token % places + torch.arange(frames, device=blocks.device) * places) // 128
    rows, count = blocks.shape[2:]
    chosen = torch.zeros(rows, count + 1, dtype=torch.bool, device=blocks.device)
    chosen.scatter_(1, blocks[0, 0].long() % (count + 1), True)
    return float(chosen[token // query_block, wanted].float().mean())
