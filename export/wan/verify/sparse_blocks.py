"""Block-sparse self-attention for diffusers' Wan, as a plain mask."""

from __future__ import annotations

import itertools
from typing import Any

import onnx
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from thor_trt.contracts import KEY_BLOCK, SparseAttention


def query_block_of(graph: onnx.GraphProto) -> int:
    """How many queries share a choice in a transformer. Release 0.1.0 left it to the default."""
    given = (x.i for node in graph.node for x in node.attribute if x.name == "query_block")
    return min(given, default=SparseAttention().query_block)


class SparseBlocks(TorchFunctionMode):
    """Each block of queries sees the `kept` blocks of keys whose means best match its own."""

    def __init__(self, kept: int, query_block: int) -> None:
        super().__init__()
        self._kept, self._query_block = kept, query_block
        self._is_self_attention = itertools.cycle((True, False))  # As in each of Wan's blocks.

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = dict(kwargs or {})
        if func is nn.functional.scaled_dot_product_attention and next(self._is_self_attention):
            kwargs |= dict(zip(("query", "key", "value"), args, strict=False))
            kwargs["attn_mask"], args = self._mask(kwargs["query"], kwargs["key"]), ()
        return func(*args, **kwargs)

    def _mask(self, q: Tensor, k: Tensor) -> Tensor:
        def means(x: Tensor, size: int) -> Tensor:
            return torch.stack([block.mean(2) for block in x.float().split(size, 2)], 2)

        scores = means(q, self._query_block) @ means(k, KEY_BLOCK).mT
        best = scores.topk(self._kept).indices
        kept = torch.zeros_like(scores, dtype=torch.bool).scatter(-1, best, True)
        tokens = torch.arange(q.shape[2], device=q.device)
        return kept[:, :, tokens // self._query_block][..., tokens // KEY_BLOCK]
