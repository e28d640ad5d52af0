"""A Qwen text model's config: what we accept, in any of its spellings."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from export.checkpoints.config_values import (
    check_fixed,
    count,
    positive,
)
from export.qwen.rope import PLAIN_ROPE, Scaling, parse_rope
from thor_trt.contracts import FusedLinear
from thor_trt.contracts.gated_attention import GATED_HEAD_WIDTH
from thor_trt.contracts.gated_delta_net import CONV_TAPS, DELTA_HEAD_WIDTH
from thor_trt.errors import Error

NEXT, DENSE_3_5, MOE_3_5 = "qwen3_next", "qwen3_5_text", "qwen3_5_moe_text"
EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"
HEAD_LAYER = HEAD.removesuffix(".weight")
HEAD_RUNS = 16  # The head is quantised a run at a time, which bounds the memory.
ROW_MULTIPLE = FusedLinear().limits()["N"].step  # Of a matrix, and of each of its runs.

# Our names for the sizes, and those of config.json.
_SIZES = {
    "vocabulary": "vocab_size",
    "width": "hidden_size",
    "max_positions": "max_position_embeddings",
    "heads": "num_attention_heads",
    "key_heads": "num_key_value_heads",
    "delta_key_heads": "linear_num_key_heads",
    "delta_value_heads": "linear_num_value_heads",
}
_MLP_SIZES = {"mlp_width": "intermediate_size"}
_MOE_SIZES = {
    "experts": "num_experts",
    "chosen_experts": "num_experts_per_tok",
    "expert_width": "moe_intermediate_size",
    "shared_width": "shared_expert_intermediate_size",
}
_SIZE_KEYS = {"num_hidden_layers", *(_SIZES | _MLP_SIZES | _MOE_SIZES).values()}
# The same in every release. Another value is another architecture.
_FIXED = {
    "head_dim": GATED_HEAD_WIDTH,
    "linear_key_head_dim": DELTA_HEAD_WIDTH,
    "linear_value_head_dim": DELTA_HEAD_WIDTH,
    "linear_conv_kernel_dim": CONV_TAPS,
    "hidden_act": "silu",
    "attention_bias": False,
    "attn_output_gate": True,
    "norm_topk_prob": True,
    "use_sliding_window": False,
    "is_causal": True,
    "per_layer_config": {},
    # transformers ignores these in this family, but vLLM computes another model for them.
    "output_gate_type": "silu",
    "qkv_bias": False,
    "layer_scale": False,
    "dual_chunk_attention_config": None,
}
_SYNONYMS: dict[str, list[str | None]] = {
    "hidden_act": ["swish"],
    "output_gate_type": ["swish", None],
    "per_layer_config": [None],
}
_DEFAULTS = {  # transformers', where they do not depend on the model's size.
    "full_attention_interval": 4,
    "decoder_sparse_step": 1,
    "rms_norm_eps": 1e-6,
    "max_position_embeddings": 32768,
}
_MIXERS = ("linear_attention", "full_attention")
_OLDER_MIXERS = {"mamba": "linear_attention", "attention": "full_attention"}
_MAX_LAYERS = _MAX_EXPERTS = 1024  # So that a damaged config fails at once.
_SUPPORTED = "Use a Qwen3-Next or Qwen3.5 checkpoint in transformers' layout."


class Layer(NamedTuple):
    has_attention: bool  # Else DeltaNet.
    has_experts: bool  # Else one gated MLP.


@dataclass(frozen=True)
class Config:
    family: str
    layers: tuple[Layer, ...]
    vocabulary: int
    width: int
    max_positions: int
    heads: int
    key_heads: int
    delta_key_heads: int
    delta_value_heads: int
    epsilon: float
    rope_theta: float
    tied_head: bool
    mlp_width: int = 0
    experts: int = 0
    chosen_experts: int = 0
    expert_width: int = 0
    shared_width: int = 0
    rope_scaling: Scaling | None = None

    @property
    def head_rows(self) -> int:
        """The vocabulary, padded if the kernels cannot take it."""
        fits = self.vocabulary % ROW_MULTIPLE == 0
        return self.vocabulary + (0 if fits else -self.vocabulary % (ROW_MULTIPLE * HEAD_RUNS))

    @property
    def drafter_layer(self) -> Layer:
        return Layer(has_attention=True, has_experts=bool(self.experts))

    def to_transformers(self) -> dict[str, Any]:
        """The content of a `config.json` for the text model."""
        sizes = {
            key: getattr(self, name) for name, key in (_SIZES | _MLP_SIZES | _MOE_SIZES).items()
        }
        rope = self.rope_scaling.to_transformers() if self.rope_scaling else PLAIN_ROPE
        stored = {key: size for key, size in sizes.items() if size} | {
            "model_type": self.family,
            "num_hidden_layers": len(self.layers),
            "layer_types": [_MIXERS[layer.has_attention] for layer in self.layers],
            "rms_norm_eps": self.epsilon,
            "rope_parameters": rope | {"rope_theta": self.rope_theta},
            "tie_word_embeddings": self.tied_head,
        }
        if self.family == NEXT:
            stored["mlp_only_layers"] = [i for i, x in enumerate(self.layers) if not x.has_experts]
        return stored


def parse_config(stored: Mapping[str, Any], where: str) -> Config:
    """From the content of a `config.json`, in the spelling of transformers 4 or 5."""
    nested = stored.get("text_config")
    text = {**_DEFAULTS, **stored, **(nested if isinstance(nested, dict) else {})}
    family = text.get("model_type")
    if family in ("qwen3_5", "qwen3_5_moe"):
        family += "_text"
    if family not in (NEXT, DENSE_3_5, MOE_3_5):
        raise Error(f"{where} describes a model of the type {family!r}. {_SUPPORTED}")
    text |= {key: _FIXED[key] for key, others in _SYNONYMS.items() if text.get(key) in others}
    check_fixed(text, _FIXED, where, _SUPPORTED)
    if _needs_default_sizes(text, family):
        from transformers import AutoConfig  # It takes seconds, and few configs need it.

        theirs = AutoConfig.for_model(family).to_dict()
        text = {key: theirs[key] for key in _SIZE_KEYS if key in theirs} | text
    layers = _layers(text, family, where)
    keys = dict(_SIZES)
    for layer in set(layers):
        keys |= _MOE_SIZES if layer.has_experts else _MLP_SIZES
    sizes = {name: count(text, key, where) for name, key in keys.items()}
    theta, scaling = parse_rope(stored, sizes["max_positions"], where)
    if scaling:
        sizes["max_positions"] = scaling.max_positions
    config = Config(
        family,
        layers,
        epsilon=positive(text, "rms_norm_eps", where),
        rope_theta=theta,
        rope_scaling=scaling,
        tied_head=bool(stored.get("tie_word_embeddings", text.get("tie_word_embeddings"))),
        **sizes,
    )
    if config.heads % config.key_heads or config.delta_value_heads % config.delta_key_heads:
        raise Error(f"{where}: the key heads do not divide the other heads. {_SUPPORTED}")
    if not config.chosen_experts <= config.experts <= _MAX_EXPERTS:
        raise Error(
            f"{where} chooses {config.chosen_experts} of {config.experts} experts; there must be "
            f"at least as many as are chosen, and at most {_MAX_EXPERTS}. {_SUPPORTED}"
        )
    return config


def _needs_default_sizes(text: Mapping[str, Any], family: str) -> bool:
    unused = {DENSE_3_5: _MOE_SIZES, MOE_3_5: _MLP_SIZES}.get(family, {})
    return bool(_SIZE_KEYS - {*unused.values(), *text})


def _layers(text: Mapping[str, Any], family: str, where: str) -> tuple[Layer, ...]:
    depth = count(text, "num_hidden_layers", where, _MAX_LAYERS)
    if (mixers := text.get("layer_types")) is None:
        interval = count(text, "full_attention_interval", where)
        mixers = [_MIXERS[(index + 1) % interval == 0] for index in range(depth)]
    if isinstance(mixers, list):
        mixers = [_OLDER_MIXERS.get(str(x), x) for x in mixers]
    if (
        not isinstance(mixers, list)
        or len(mixers) != depth
        or any(x not in _MIXERS for x in mixers)
    ):
        raise Error(f"{where}: layer_types must give {' or '.join(_MIXERS)} for {depth} layers.")
    experts = [family == MOE_3_5] * depth
    if family == NEXT and text.get("num_experts") != 0:
        step = count(text, "decoder_sparse_step", where)
        if not isinstance(dense := text.get("mlp_only_layers") or [], list):
            raise Error(f"{where}: mlp_only_layers is {dense!r}; it must be a list.")
        experts = [index not in dense and (index + 1) % step == 0 for index in range(depth)]
    return tuple(Layer(x == "full_attention", y) for x, y in zip(mixers, experts, strict=True))
