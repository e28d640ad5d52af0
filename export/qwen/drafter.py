"""The drafter's weights and their formats. It is the checkpoint's multi-token prediction head."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from dataclasses import replace

from torch import Tensor

from export.checkpoints.weights import Computed, LazyTensor, Weights
from export.qwen.config import EMBEDDING, HEAD, HEAD_LAYER, Config
from export.qwen.options import DRAFT_HEAD, MTP, Options
from export.qwen.precision import choose_layers
from export.qwen.source import Source
from export.rounding.precision import Layer
from thor_trt.errors import Error

FC = f"{MTP}fc.weight"
FC_INPUTS = ("embedding", "hidden")  # In the order of its columns.


def check_options(config: Config, options: Options) -> None:
    if (count := options.draft_vocabulary) is None:
        return
    if not options.drafter:
        raise Error(
            "--draft-vocabulary needs a multi-token prediction head, and this checkpoint has none "
            "that can be used. Leave it out."
        )
    if not 1 <= count <= config.vocabulary:
        raise Error(f"--draft-vocabulary is {count}; give 1 to {config.vocabulary} tokens.")


def shares_head(options: Options, layers: Mapping[str, Layer]) -> bool:
    """Otherwise the drafter has an NVFP4 copy, since the head is most of what a draft reads."""
    head = (
        layers[HEAD_LAYER].weight_format if HEAD_LAYER in layers else options.format_of(HEAD_LAYER)
    )
    return not options.draft_vocabulary and (head == "nvfp4" or options.precision == "bf16")


def drafter_weights(source: Source, own_head: bool) -> Weights:
    """`fc` comes as a matrix for each of its inputs, so that each can be fused with its norm."""
    assert source.drafter
    tensors, width = dict(source.drafter.tensors), source.config.width
    fc = tensors.pop(FC)
    for index, name in enumerate(FC_INPUTS):
        half = functools.partial(_columns, fc, slice(index * width, (index + 1) * width))
        tensors[f"{MTP}fc_{name}.weight"] = Computed((width, width), half)
    if own_head:
        head = source.weights.tensors[EMBEDDING if source.config.tied_head else HEAD]
        tensors[f"{DRAFT_HEAD}.weight"] = head
    return Weights(tensors)


def choose_drafter_layers(
    source: Source, options: Options, layers: Mapping[str, Layer]
) -> dict[str, Layer]:
    """Those that it does not share with the decoder, whose `layers` are given."""
    if not options.drafter:
        return {}
    keep = [rule for rule in options.keep if rule.lower().startswith(MTP[:-1])]
    weights = drafter_weights(source, own_head=False)
    own = choose_layers(weights, replace(options, keep=keep, drafter=False))
    del own[HEAD_LAYER]
    if not shares_head(options, layers):
        stored = source.weights.storage(HEAD)
        own[DRAFT_HEAD] = Layer("nvfp4", not (stored.usable and stored.weight_format == "nvfp4"))
    return own


def _columns(matrix: LazyTensor, columns: slice, rows: slice) -> Tensor:
    return matrix.values(rows)[:, columns].contiguous()
