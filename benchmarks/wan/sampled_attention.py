"""References on a sample of the queries, for sizes at which all of them would take too long."""

from __future__ import annotations

import math
from contextlib import AbstractContextManager
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from thor_trt.definitions import block_attention

_QUERY_BLOCKS = 8  # Evenly spaced, with the first and the last.


def sampled_attention() -> AbstractContextManager[Any]:
    """Inside, the definitions of attention give NaN for the other blocks of consecutive queries."""
    attend_blocks = block_attention.attend_blocks

    def attend_some(
        q: Tensor, k: Tensor, v: Tensor, sizes: Tensor, blocks: Tensor, arithmetic: str
    ) -> Tensor:
        some = torch.linspace(0, q.shape[2] - 1, _QUERY_BLOCKS).round().long().unique().tolist()
        y = torch.full_like(q, math.nan)
        y[:, :, some] = attend_blocks(q[:, :, some], k, v, sizes, blocks[:, :, some], arithmetic)
        return y

    return mock.patch.object(block_attention, "attend_blocks", attend_some)


def defined_rows(actual: Tensor, expected: Tensor) -> tuple[Tensor, Tensor]:
    """The rows of both in which the reference has numbers. All of ours must have."""
    defined = ~expected.isnan().any(-1)
    if not defined.any() or not actual.isfinite().all():
        raise AssertionError("the result or its whole reference is not finite")
    return actual[defined], expected[defined]
