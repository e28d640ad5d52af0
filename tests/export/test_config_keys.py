"""A config's key that would change the model is followed or refused, and never passed over."""

import dataclasses

import pytest
import transformers

from export.qwen import miniature
from export.qwen.config import DENSE_3_5, MOE_3_5, NEXT, parse_config
from export.wan.source.base_configs import parse_text_config
from thor_trt import Error

QWEN = miniature.CONFIG.to_transformers()
# These concern training, loading or generation.
OUTSIDE_THE_GRAPH = {"attention_dropout", "initializer_range", "router_aux_loss_coef", "use_cache"}
OUTSIDE_THE_GRAPH |= {"output_router_logits", "pad_token_id", "bos_token_id", "eos_token_id"}


@pytest.mark.parametrize("spelling", ["silu", "swish", None])
def test_silu_is_accepted_by_any_name(spelling):
    assert parse_config(QWEN | {"output_gate_type": spelling}, "config.json") == miniature.CONFIG


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("output_gate_type", "sigmoid"),
        ("is_causal", False),
        ("per_layer_config", {"1": {"rms_norm_eps": 0.1}}),
        ("qkv_bias", True),
        ("layer_scale", True),
        ("dual_chunk_attention_config", {"chunk_size": 262144}),
    ],
)
def test_other_math_is_refused_by_name(key, value):
    for stored in QWEN | {key: value}, {"text_config": QWEN | {key: value}}:
        with pytest.raises(Error, match=f"{key} is .*only"):
            parse_config(stored, "config.json")


@pytest.mark.parametrize("family", [NEXT, DENSE_3_5, MOE_3_5])
def test_every_setting_that_transformers_declares_is_read(family):
    def fields(config):
        return {field.name for field in dataclasses.fields(config)}

    theirs = transformers.AutoConfig.for_model(family, mlp_only_layers=[0])
    stored = theirs.to_dict()
    parsed = parse_config(stored, "config.json")
    keys = fields(theirs) - fields(transformers.PreTrainedConfig) - OUTSIDE_THE_GRAPH
    assert len(keys) > 15
    for key in keys:
        try:
            other = parse_config(stored | {key: "other"}, "config.json")
        except Error:
            continue
        assert other != parsed, key


@pytest.mark.parametrize(("key", "value"), [("dense_act_fn", "relu"), ("is_gated_act", False)])
def test_the_text_encoders_activation_cannot_be_overridden(key, value):
    stored = transformers.UMT5Config().to_dict()
    assert parse_text_config(stored, "config.json")["feed_forward_proj"] == "gated-gelu"
    with pytest.raises(Error, match=f"{key} is"):
        parse_text_config(stored | {key: value}, "config.json")
