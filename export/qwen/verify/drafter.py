"""Compare a bundle's drafter with transformers' layers, composed as vLLM composes them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from export.checkpoints.weights import Weights
from export.qwen.config import EMBEDDING, HEAD_LAYER
from export.qwen.drafter import FC, FC_INPUTS
from export.qwen.options import DRAFT_HEAD, MTP
from export.qwen.source import Source
from export.qwen.tracing import build_on_meta
from export.qwen.verify.slots import Pool
from export.qwen.verify.upstream import Outputs, round_plainly, run_model
from export.rounding.precision import Layer
from thor_trt.runtime.backend import Graph

_STEP_TOKENS = 3  # The last of them is padding in every other step.


def run_drafter(
    decoder: Graph, drafter: Graph, tokens: Sequence[int], prompt: int
) -> tuple[list[int], Outputs]:
    """Feeds both a prompt and then steps. Gives the rows after which it drafted, and its outputs.

    A row's logits are NaN unless its draft is the best of them.
    """
    pools = [
        Pool(x, 1, x.largest("capacity") or len(tokens) + _STEP_TOKENS) for x in (decoder, drafter)
    ]
    padded, start, width, length = [*tokens, *[0] * _STEP_TOKENS], 0, prompt, prompt
    rows, logits, hidden = [], [], []
    while start + length < len(tokens):
        counts = {"lengths": [length], "positions": [start], "slots": [0]}
        ids, following = ([padded[x : x + width]] for x in (start, start + 1))
        main = pools[0].run(counts | {"input_ids": ids, "logit_rows": [0]}, ["hidden"])
        outputs = ["logits", "draft_hidden", "draft_ids", "draft_positions"]
        drafted = pools[1].run(counts | {"input_ids": following} | main, outputs)
        scores, last, best, position = (drafted[x].numpy().astype(np.float32)[0] for x in outputs)
        rows.append(start + length - 1)
        logits.append(scores if scores[int(best[0])] == scores.max() else scores * np.nan)
        hidden.append(last[0])
        start, width, length = int(position), _STEP_TOKENS, _STEP_TOKENS - len(rows) % 2
    return rows, Outputs(*(torch.from_numpy(np.stack(x)) for x in (logits, hidden)))


@torch.no_grad()
def run_upstream_drafter(
    source: Source,
    following: Sequence[int],
    hidden: Tensor,
    rounding: Mapping[str, Layer] | None = None,
) -> Outputs:
    """Row t has the main model's `hidden` of token t, and the token that is `following` it.

    `rounding` is as in `run_model`, with the decoder's layers and the drafter's.
    """
    assert source.drafter
    config = replace(source.config, layers=(source.config.drafter_layer,))
    dtype, stored = torch.float32 if rounding is None else torch.bfloat16, source.drafter
    embedding = torch.cat([source.weights.tensor(EMBEDDING, slice(x, x + 1)) for x in following])
    norm, halves = build_on_meta(config).model.norm, []
    fc = stored.tensor(FC).to(dtype).split(config.width, 1)
    for name, x, weight in zip(FC_INPUTS, (embedding, hidden), fc, strict=True):
        gain = {"weight": stored.tensor(f"{MTP}pre_fc_norm_{name}.weight").float()}
        x = torch.func.functional_call(norm, gain, x.to(dtype))
        if rounding and (layer := rounding[f"{MTP}fc_{name}"]).weight_format != "bf16":
            x = round_plainly(x, layer, None)
            weight = round_plainly(weight, layer, float(weight.abs().max()))
        halves.append((x, weight))
    inputs, matrix = (torch.cat(parts, 1) for parts in zip(*halves, strict=True))

    def renamed(name: str) -> str:
        return HEAD_LAYER if name == DRAFT_HEAD else name.replace(MTP, "model.")

    tensors = {**source.weights.tensors, **{renamed(k): x for k, x in stored.tensors.items()}}
    formats, projections = None, []
    if rounding is not None:
        formats = {name: x for name, x in rounding.items() if not name.startswith("model.")}
        formats |= {renamed(name): x for name, x in rounding.items() if name.startswith(MTP)}
        # Only these see a whole prompt, and a few rows stay in BF16.
        projections = [
            k for k, x in formats.items() if "self_attn" in k and x.weight_format != "bf16"
        ]
    return run_model(config, Weights(tensors), inputs @ matrix.T, formats, projections)
