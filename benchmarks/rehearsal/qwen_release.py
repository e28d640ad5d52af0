"""NVIDIA's Qwen3-Next-80B in NVFP4, as ModelOpt writes it."""

from __future__ import annotations

import itertools
import string
from dataclasses import replace
from fnmatch import fnmatchcase
from typing import Any

from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from benchmarks.common.stand_in_hub import Content, Repository
from benchmarks.qwen.qwen_config import NEXT_80B
from benchmarks.rehearsal.random_files import INPUT_SCALE, Pools, Stored, json_file, scalar, shards
from export.qwen.config import EMBEDDING, Config
from export.qwen.miniature import CONFIG, GENERATION, RandomWeights, text_files
from export.qwen.options import RELEASES
from export.qwen.shapes import drafter_shapes, tensor_shapes
from thor_trt.bundle.manifest import TEMPLATE_NAME, TOKENIZER_NAME
from thor_trt.formats import NVFP4_BLOCK

_SMALL = replace(CONFIG, vocabulary=1024)
_SHARDS = 11
_LEFT_IN_BF16 = [
    "lm_head",
    "*.linear_attn.conv1d",
    "*.linear_attn.in_proj_ba",
    "*.linear_attn.in_proj_qkvz",
    "*.mlp.gate",
    "*.mlp.shared_expert_gate",
    "*.self_attn.q_proj",
    "*.self_attn.k_proj",
    "*.self_attn.v_proj",
    "mtp.layers.0*",
]
_MARKERS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
_IDS_PAST_THE_WORDS = 293  # The markers come first among them.


def repositories(miniature: bool) -> dict[str, Repository]:
    return {RELEASES["qwen3-next"]: checkpoint(_SMALL if miniature else NEXT_80B)}


def checkpoint(config: Config) -> Repository:
    words = config.vocabulary - _IDS_PAST_THE_WORDS
    end_of_text, _, end_of_turn = range(words, words + len(_MARKERS))
    ids = {"bos_token_id": end_of_text, "eos_token_id": end_of_turn}
    quantisation = {
        "quant_algo": "NVFP4",
        "kv_cache_quant_algo": "FP8",
        "group_size": NVFP4_BLOCK,
        "exclude_modules": _LEFT_IN_BF16,
    }
    tokenizer_config = {
        "tokenizer_class": "Qwen2Tokenizer",
        "eos_token": _MARKERS[2],
        "pad_token": _MARKERS[0],
    }
    return {
        "config.json": json_file(_as_released(config) | ids),
        "generation_config.json": json_file(
            GENERATION | ids | {"eos_token_id": [end_of_turn, end_of_text]}
        ),
        "hf_quant_config.json": json_file(
            {"producer": {"name": "modelopt"}, "quantization": quantisation}
        ),
        "tokenizer_config.json": json_file(tokenizer_config),
        TOKENIZER_NAME: _tokenizer(words),
        TEMPLATE_NAME: Content([text_files()[TEMPLATE_NAME]]),
        **shards("model", _tensors(config), _SHARDS),
    }


def _as_released(config: Config) -> dict[str, Any]:
    """In the spelling of transformers 4."""
    stored: dict[str, Any] = config.to_transformers() | {"transformers_version": "4.57.0"}
    rope = stored.pop("rope_parameters")
    del stored["layer_types"], rope["rope_type"]
    rest = {"architectures": ["Qwen3NextForCausalLM"], "torch_dtype": "bfloat16"}
    return stored | rope | rest | {"full_attention_interval": 4, "rope_scaling": None}


def _tensors(config: Config) -> dict[str, Stored]:
    pools = Pools(lambda key, shape: RandomWeights({key: shape}).tensor(key))
    tensors: dict[str, Stored] = {}
    for key, shape in tensor_shapes(config).items():
        layer = key.removesuffix(".weight")
        if len(shape) == 2 and key != EMBEDDING and not _is_left_in_bf16(layer):
            matrix = pools.nvfp4(key, shape, swizzled=False)
            tensors |= {
                key: matrix.codes,
                f"{layer}.weight_scale": matrix.block_scales,
                f"{layer}.weight_scale_2": scalar(matrix.global_scale),
                f"{layer}.input_scale": scalar(INPUT_SCALE),
            }
        else:
            tensors[key] = pools.floats(key, shape)
        if layer.endswith(("k_proj", "v_proj")):
            tensors[f"{layer}.{layer[-len('k_proj')]}_scale"] = scalar(1.0)  # Of the KV cache.
    return tensors | {
        key: pools.floats(key, shape) for key, shape in drafter_shapes(config).items()
    }


def _is_left_in_bf16(layer: str) -> bool:
    return ".experts." not in layer and any(fnmatchcase(layer, x) for x in _LEFT_IN_BF16)


def _tokenizer(size: int) -> Content:
    """Byte-level BPE, in which each word is a shorter one and a letter."""
    tokens, merges = sorted(pre_tokenizers.ByteLevel.alphabet()), []
    stems = ["\u0120", *string.ascii_lowercase]  # The first stands for a space.
    pairs = ((stem, letter) for stem in stems for letter in string.ascii_lowercase)
    for stem, letter in itertools.islice(pairs, size - len(tokens)):
        merges.append((stem, letter))
        tokens.append(stem + letter)
        stems.append(stem + letter)
    tokenizer = Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, merges))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(_MARKERS)
    return Content([tokenizer.to_str(pretty=True).encode()])
