"""The standard ONNX ops that our graphs hold, as torch calls.

An entry takes a node's inputs in order (None for one left out) and its attributes by name.
INT64 tensors are shapes and indices. They live on the host, so reading them never waits for a GPU.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch
from onnx import TensorProto
from torch import Tensor
from torch.nn import functional

TORCH_TYPES: dict[int, torch.dtype] = {
    TensorProto.BFLOAT16: torch.bfloat16,
    TensorProto.FLOAT: torch.float32,
    TensorProto.INT8: torch.int8,
    TensorProto.INT32: torch.int32,
    TensorProto.INT64: torch.int64,
}


def _reshape(x: Tensor, shape: Tensor, allowzero: int = 0) -> Tensor:
    sizes = enumerate(shape.tolist())
    return x.reshape([size if size or allowzero else x.shape[axis] for axis, size in sizes])


def _unsqueeze(x: Tensor, axes: Tensor) -> Tensor:
    rank = x.ndim + axes.numel()
    for axis in sorted(axis % rank for axis in axes.flatten().tolist()):
        x = x.unsqueeze(axis)
    return x


def _slice(
    x: Tensor, starts: Tensor, ends: Tensor, axes: Tensor | None = None, steps: Tensor | None = None
) -> Tensor:
    index = [slice(None)] * x.ndim
    for i, (start, end) in enumerate(zip(starts.tolist(), ends.tolist(), strict=True)):
        axis = i if axes is None else int(axes[i])
        step = 1 if steps is None else int(steps[i])
        index[axis] = slice(start, min(end, x.shape[axis]), step)
    return x[tuple(index)]


def _split(
    x: Tensor, sizes: Tensor | None = None, axis: int = 0, num_outputs: int = 1
) -> Sequence[Tensor]:
    return x.chunk(num_outputs, axis) if sizes is None else x.split(sizes.tolist(), axis)


def _gather(x: Tensor, indices: Tensor, axis: int = 0) -> Tensor:
    return x[(slice(None),) * (axis % x.ndim) + (indices,)]


def _scatter(x: Tensor, indices: Tensor, updates: Tensor, reduction: str = "none") -> Tensor:
    accumulate = {"none": False, "add": True}[reduction]
    return x.index_put(indices.to(x.device).unbind(-1), updates, accumulate)


def _gemm(
    a: Tensor,
    b: Tensor,
    c: Tensor,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Tensor:
    return torch.addmm(c, a.T if transA else a, b.T if transB else b, beta=beta, alpha=alpha)


def _conv(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    strides: Sequence[int] = (1, 1, 1),
    pads: Sequence[int] = (0,) * 6,
    dilations: Sequence[int] = (1, 1, 1),
    group: int = 1,
    kernel_shape: Sequence[int] = (),
    auto_pad: str = "NOTSET",
) -> Tensor:
    if auto_pad != "NOTSET":
        raise NotImplementedError(f"auto_pad {auto_pad}")
    before, after, dtype = list(pads[:3]), list(pads[3:]), x.dtype
    if before != after:
        x, before = _padded(x, before, after), [0, 0, 0]
    # cuDNN's own layout. The other ops keep it, so only a graph's first convolution copies.
    x = x.contiguous(memory_format=torch.channels_last_3d)
    if x.is_cpu:  # Few processors convolve BF16 at any speed.
        x, weight, bias = x.float(), weight.float(), None if bias is None else bias.float()
    y = functional.conv3d(x, weight, bias, strides, before, dilations, group)
    return y.to(dtype).contiguous(memory_format=torch.channels_last_3d)


def _padded(x: Tensor, before: Sequence[int], after: Sequence[int]) -> Tensor:
    """With zeros around its last axes."""
    pairs = zip(reversed(before), reversed(after), strict=True)
    return functional.pad(x, [size for pair in pairs for size in pair])


def _concat(*xs: Tensor, axis: int) -> Tensor:
    if xs[0].ndim == 5 and axis == 2:  # Videos, which stay channels last.
        return torch.cat([x.movedim(1, -1) for x in xs], 1).movedim(-1, 1)
    return torch.cat(xs, axis)


def _resize(
    x: Tensor,
    roi: None,
    scales: None,
    sizes: Tensor,
    coordinate_transformation_mode: str,
    nearest_mode: str,
) -> Tensor:
    """Of a video, by whole factors. torch's own would leave the channels-last layout."""
    batch, channels, *extent = x.shape
    pairs = list(zip(extent, sizes.tolist()[2:], strict=True))
    floors = (coordinate_transformation_mode, nearest_mode) == ("asymmetric", "floor")
    if not floors or any(new % old for old, new in pairs):
        raise NotImplementedError("Resize other than by repeating")
    spread = x.movedim(1, -1)[:, :, None, :, None, :, None]
    repeated = spread.expand(batch, *(n for old, new in pairs for n in (old, new // old)), channels)
    return repeated.reshape(batch, *(new for _, new in pairs), channels).movedim(-1, 1)


def _layer_norm(
    x: Tensor,
    scale: Tensor,
    bias: Tensor | None = None,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> Tensor:
    return functional.layer_norm(x, x.shape[axis:], scale, bias, epsilon)


def _rms_norm(
    x: Tensor, scale: Tensor, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> Tensor:
    return functional.rms_norm(x, x.shape[axis:], scale, epsilon)


def _attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    is_causal: int = 0,
    scale: float | None = None,
    softcap: float = 0.0,
    qk_matmul_output_mode: int = 0,
    q_num_heads: int = 0,  # The shapes of 4-D inputs already say these two.
    kv_num_heads: int = 0,
) -> Tensor:
    if softcap:
        raise NotImplementedError("softcap")
    return functional.scaled_dot_product_attention(q, k, v, is_causal=bool(is_causal), scale=scale)


STANDARD_OPS: dict[str, Callable[..., Tensor | Sequence[Tensor]]] = {
    "Add": torch.add,
    "ArgMax": lambda x, axis=0: x.argmax(axis, keepdim=True),
    "Attention": _attention,
    "Cast": lambda x, to: x.to(TORCH_TYPES[to]),
    "Concat": _concat,
    "Conv": _conv,
    "Cos": torch.cos,
    "Div": lambda a, b: torch.div(a, b, rounding_mode=None if a.is_floating_point() else "trunc"),
    "Expand": lambda x, shape: x.expand(torch.broadcast_shapes(x.shape, shape.tolist())),
    "Gather": _gather,
    "GatherElements": lambda x, indices, axis=0: x.gather(axis, indices.long()),
    "Gelu": functional.gelu,
    "Gemm": _gemm,
    "Identity": lambda x: x,
    "LayerNormalization": _layer_norm,
    "MatMul": torch.matmul,
    "Max": torch.maximum,
    "Mul": torch.mul,
    "Pad": lambda x, pads: _padded(x, *pads.view(2, -1).tolist()),
    "Range": lambda start, limit, step: torch.arange(int(start), int(limit), int(step)),
    "ReduceMean": lambda x, axes, keepdims=1: x.mean(axes.tolist(), bool(keepdims)),
    "Relu": torch.relu,
    "Reshape": _reshape,
    "Resize": _resize,
    "RMSNormalization": _rms_norm,
    "ScatterND": _scatter,
    "Shape": lambda x, start=0, end=None: torch.tensor(x.shape[start:end], dtype=torch.int64),
    "Sigmoid": torch.sigmoid,
    "Sin": torch.sin,
    "Slice": _slice,
    "Softmax": lambda x, axis=-1: x.softmax(axis),
    "Split": _split,
    "Sqrt": torch.sqrt,
    "Squeeze": lambda x, axes=None: x.squeeze() if axes is None else x.squeeze(axes.tolist()),
    "Sub": torch.sub,
    "TopK": lambda x, k, axis=-1: x.topk(int(k), axis),
    "Transpose": lambda x, perm: x.permute(perm),
    "Unsqueeze": _unsqueeze,
}
