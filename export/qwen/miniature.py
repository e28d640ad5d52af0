"""Qwen3-Next's real architecture, narrow and shallow, with seeded random weights."""

from __future__ import annotations

import math
import zlib
from functools import partial

import numpy as np
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from torch import Tensor

from export.checkpoints.weights import Computed, Weights
from export.qwen.config import NEXT, Config, Layer
from thor_trt.bundle.manifest import TEMPLATE_NAME, TOKENIZER_NAME
from thor_trt.contracts import Shape

# Bundles record it. Raise it whenever the sizes, the draws or the tokenizer change.
REVISION = 1

CONFIG = Config(
    NEXT,
    layers=(*[Layer(has_attention=False, has_experts=True)] * 3, Layer(True, True)),
    vocabulary=384,
    width=256,
    max_positions=4096,
    heads=4,
    key_heads=2,
    delta_key_heads=2,
    delta_value_heads=4,
    epsilon=1e-6,
    rope_theta=1e7,
    tied_head=False,
    experts=16,
    chosen_experts=4,
    expert_width=128,
    shared_width=128,
)

# Qwen3-Next-Instruct's, with a limit: random weights seldom give a stop token.
GENERATION = {
    "do_sample": True,
    "temperature": 0.7,
    "top_k": 20,
    "top_p": 0.8,
    "max_new_tokens": 32,
}

_MARKERS = ("<|endoftext|>", "<|im_start|>", "<|im_end|>")
_TEMPLATE = """\
{% for message in messages %}
<|im_start|>{{ message.role }}
{{ message.content }}<|im_end|>
{% endfor %}
{% if add_generation_prompt %}
<|im_start|>assistant
{% endif %}"""


class RandomWeights(Weights):
    """Each tensor follows from its name alone, so none needs to be stored."""

    def __init__(self, shapes: dict[str, Shape]) -> None:
        def read(key: str, rows: slice) -> Tensor:
            generator = np.random.default_rng(zlib.crc32(key.encode()))
            return torch.from_numpy(draw(generator, key, shapes[key]))[rows].bfloat16()

        super().__init__({key: Computed(x, partial(read, key)) for key, x in shapes.items()})


def draw(generator: np.random.Generator, key: str, shape: Shape) -> np.ndarray:
    """Default initialisation has unit gains and forgets at once, which hides most faults."""
    if key.endswith("A_log"):  # From heads that remember hundreds of tokens to quick ones.
        return generator.permutation(np.linspace(-5, -0.5, shape[0]))
    if key.endswith(("q_norm.weight", "k_norm.weight", "dt_bias")):
        return generator.uniform(0, 1, shape)
    if key.endswith("norm.weight") or "pre_fc_norm" in key:
        return generator.uniform(-0.5, 0.5, shape) + ("linear_attn" in key)
    values = generator.standard_normal(shape, np.float32)
    if "embed_tokens" in key:
        return values
    decisive = 3 if key.endswith("mlp.gate.weight") else 1  # A near tie then has a small share.
    return values * (decisive / math.sqrt(shape[-1]))


def text_files() -> dict[str, bytes]:
    """A tokenizer with a token for each byte, and ChatML. As in the releases, some ids are idle."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({token: index for index, token in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(list(_MARKERS))
    return {TOKENIZER_NAME: tokenizer.to_str().encode(), TEMPLATE_NAME: _TEMPLATE.encode()}
