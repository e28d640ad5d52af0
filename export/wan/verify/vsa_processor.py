"""Video sparse attention as a diffusers attention processor, in the plainest terms.

It shares nothing with the plugins' definitions: tokens stay in place, and a tile is only a label.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn


@dataclass
class VsaProcessor:
    grid: Sequence[int]
    gate: nn.Module | None
    sparsity: float = 0.0

    def __call__(
        self,
        attn: Any,
        hidden_states: Tensor,
        encoder_hidden_states: None,
        attention_mask: None,
        rotary_emb: tuple[Tensor, Tensor],
    ) -> Tensor:
        def heads(x: Tensor) -> Tensor:
            return x.unflatten(2, (attn.heads, -1)).transpose(1, 2)

        q = _rotate(heads(attn.norm_q(attn.to_q(hidden_states))), *rotary_emb)
        k = _rotate(heads(attn.norm_k(attn.to_k(hidden_states))), *rotary_emb)
        v = heads(attn.to_v(hidden_states))

        tile_of = _tile_of_each_token(self.grid).to(q.device)
        members = nn.functional.one_hot(tile_of).T.float()
        averaging = members / members.sum(1, keepdim=True)
        q_means, k_means, v_means = ((averaging @ x.float()).to(x.dtype) for x in (q, k, v))
        scores = q_means.float() @ k_means.float().mT / math.sqrt(q.shape[-1])

        best = scores.topk(math.ceil((1 - self.sparsity) * len(members))).indices
        kept = torch.zeros_like(scores, dtype=torch.bool).scatter(-1, best, True)
        mask = kept[:, :, tile_of][:, :, :, tile_of]
        y = nn.functional.scaled_dot_product_attention(q, k, v, attn_mask=mask)
        if self.gate is not None:
            coarse = scores.softmax(-1).to(v.dtype) @ v_means
            y = y + heads(self.gate(hidden_states)) * coarse[:, :, tile_of]
        return attn.to_out[0](y.transpose(1, 2).flatten(2))


def _tile_of_each_token(grid: Sequence[int]) -> Tensor:
    positions = torch.cartesian_prod(*(torch.arange(size) for size in grid))
    return (positions // 4).unique(dim=0, return_inverse=True)[1]


def _rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """diffusers' tables are [1, tokens, 1, 128], with each value twice."""
    turn = torch.complex(cos[:, :, 0, ::2].float(), sin[:, :, 0, ::2].float())
    pairs = torch.complex(x[..., ::2].float(), x[..., 1::2].float())
    return torch.view_as_real(pairs * turn).flatten(-2).to(x.dtype)
