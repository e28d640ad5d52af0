"""Checkpoints as people change and save them, against what transformers makes of them."""

import copy
import json
import re
import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file

import thor_trt
from benchmarks.qwen.qwen_config import NEXT_80B
from export.qwen.config import parse_config
from export.qwen.limits import check_kernel_limits
from export.qwen.options import Options
from export.qwen.precision import calibrate, choose_layers
from export.qwen.rewrites.mixers import _attention
from export.qwen.rope import notes_on_rope
from export.qwen.shapes import tensor_shapes
from export.qwen.source import open_source
from export.qwen.tracing import plain_functions
from tests.export import writers
from tests.export.editing import edit_json
from tests.export.qwen.quantised import export, verify
from tests.support import qwen_models
from tests.support.gpu import needs_gpu
from tests.support.qwen_models import row_errors
from thor_trt import Error
from thor_trt.bundle.manifest import read_manifest
from thor_trt.definitions.gated_attention import norm_and_rotate

AS_ON_THE_CARD = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 262144}
TOKENS = 259  # The tokenizer's length.
IDS = [token % TOKENS for token in qwen_models.tokens(200)]


def logits_of(folder):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    with torch.no_grad(), plain_functions(model):
        return model(torch.tensor([IDS]), use_cache=False).logits[0]


@pytest.fixture(scope="module")
def tuned(tmp_path_factory):
    """One export for both changes: the checkpoint, its bundle, and its logits without YaRN."""
    root = tmp_path_factory.mktemp("tuned")
    ignored = shutil.ignore_patterns("model*")
    folder = shutil.copytree(qwen_models.checkpoint("dense"), root / "model", ignore=ignored)
    model = qwen_models.upstream("dense")
    model.resize_token_embeddings(TOKENS)
    model.save_pretrained(folder)
    unscaled = logits_of(folder)
    yarn = AS_ON_THE_CARD | {"original_max_position_embeddings": 2048}
    edit_json(folder / "config.json", rope_parameters=model.config.rope_parameters | yarn)
    assert export(root / "bundle", folder, *qwen_models.BF16) == 0
    return folder, root / "bundle", unscaled


@qwen_models.on_each_backend
def test_a_resized_vocabulary_with_yarn_gives_transformers_logits(tuned, backend):
    folder, bundle, unscaled = tuned
    ours, expected = thor_trt.LanguageModel(bundle, backend).logits(IDS), logits_of(folder)
    assert ours.shape == expected.shape == (len(IDS), TOKENS)
    assert row_errors(ours, expected).median() < 0.02 < row_errors(ours, unscaled).median() / 3
    assert read_manifest(bundle)["config"]["max_positions"] == 8192


def test_the_padding_is_never_a_candidate(tuned):
    prediction = qwen_models.decoder(tuned[1], "reference").predict(IDS[:5], 0)
    (ids,), _ = prediction.candidates()
    assert len(set(ids)) == 128 and max(ids) < TOKENS
    assert verify(tuned[1], tuned[0]) == 0


def scaled(scaling, **others):
    return {"rope_theta": 1e7, "rope_scaling": scaling, **others}


PLAIN = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e7}}
ORIGINAL = "original_max_position_embeddings"
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LONG_FACTORS = [1 + pair / 4 for pair in range(32)]
LONGROPE = {"rope_type": "longrope", "long_factor": LONG_FACTORS, "short_factor": [0.9, 1.2] * 16}


@pytest.mark.parametrize(
    ("rope", "stretch", "note"),
    [
        (scaled(AS_ON_THE_CARD), 4, ""),
        (scaled({"type": "yarn", "factor": 2}), 2, ""),
        (scaled(AS_ON_THE_CARD | {"attention_factor": 1.5, "beta_fast": 64}), 4, ""),
        (scaled(AS_ON_THE_CARD | {"mscale": 1.0, "mscale_all_dim": 0.5, "beta_slow": 2}), 4, ""),
        (scaled(AS_ON_THE_CARD | {"factor": None, ORIGINAL: 4096, "truncate": False}), 1, ""),
        (scaled(AS_ON_THE_CARD, **{ORIGINAL: 4096}), 1, ""),
        (scaled({"rope_type": "linear", "factor": 2.5}), 2.5, ""),
        (scaled({"rope_type": "linear", "factor": 0.5}), 1, ""),
        (scaled(LLAMA3 | {ORIGINAL: 65536}), 2, ""),
        (scaled(LONGROPE | {ORIGINAL: 16384}), 1 / 16, "set short_factor"),
        (
            scaled(LONGROPE | {"short_factor": LONG_FACTORS, "factor": 99, ORIGINAL: 4096}),
            99 / 64,
            "",
        ),
        (scaled({"rope_type": "proportional"}), 1, ""),
        (scaled({"rope_type": "proportional", "factor": 2.0}, partial_rotary_factor=0.2), 2, ""),
        (scaled(AS_ON_THE_CARD, partial_rotary_factor=0.125), 4, ""),
        (scaled(None, partial_rotary_factor=0.125), 1, ""),
        (scaled({"type": "dynamic", "factor": 2.0}), 1, "Use YaRN"),
        (scaled(AS_ON_THE_CARD, rope_parameters={"rope_theta": 5e5}), 4, "replaces all"),
        ({"rope_scaling": AS_ON_THE_CARD}, 4, "default of 10000"),
        (PLAIN | {"rope_scaling": AS_ON_THE_CARD | {"rope_theta": 1e7}}, 4, "replaces all"),
        ({"rope_parameters": PLAIN["rope_parameters"] | AS_ON_THE_CARD}, 4, ""),
        (PLAIN | {"rope_scaling": None}, 1, ""),
    ],
)
def test_a_head_turns_as_in_transformers(rope, stretch, note):
    from transformers.models.qwen3_next import modeling_qwen3_next as upstream

    stored = {k: x for k, x in NEXT_80B.to_transformers().items() if k != "rope_parameters"} | rope
    config, notes = parse_config(stored, "config.json"), " ".join(notes_on_rope(stored))
    assert config.max_positions == 262144 * stretch
    assert note in notes and bool(note) == bool(notes)
    theirs, traced = (
        upstream.Qwen3NextRotaryEmbedding(transformers.AutoConfig.for_model(**copy.deepcopy(x)))
        for x in (stored, config.to_transformers())
    )
    torch.testing.assert_close(traced.inv_freq, theirs.inv_freq, rtol=1e-6, atol=0)
    x = torch.randn(1, 3, 256, generator=torch.Generator().manual_seed(0))
    x, places = torch.nn.functional.rms_norm(x, [256]), torch.tensor([1, 700, 9000])
    expected, _ = upstream.apply_rotary_pos_emb(x[None], x[None], *theirs(x, places[None]))
    mixer = _attention(config)
    order, gain = list(mixer.gain_order), torch.tensor(mixer.gain_factors or [1.0] * 256)
    ours = norm_and_rotate(mixer.op, x[..., order], gain, places)
    assert (
        sorted(order) == list(range(256)) and traced.attention_scaling == theirs.attention_scaling
    )
    torch.testing.assert_close(ours, expected[0, ..., order], rtol=0, atol=3e-3)  # FP32 angles.
    rows = [row for _, *ends in mixer.projections["x"][1] for row in range(*ends)]
    assert rows[:256] == rows[2 * 16 * 256 :][:256] == order  # The first query and the first key.


@needs_gpu
@pytest.mark.parametrize(
    "scaling",
    [{"rope_type": "proportional"}, LLAMA3 | {ORIGINAL: 256}, LONGROPE | {ORIGINAL: 256}],
    ids=lambda scaling: scaling["rope_type"],
)
def test_other_kinds_of_rope_give_transformers_logits(tmp_path, scaling):
    folder = shutil.copytree(qwen_models.checkpoint("dense"), tmp_path / "model")
    unscaled = logits_of(folder)
    edit_json(folder / "config.json", rope_parameters=PLAIN["rope_parameters"] | scaling)
    assert export(tmp_path / "bundle", folder, *qwen_models.BF16) == 0
    ours = thor_trt.LanguageModel(tmp_path / "bundle", "cuda").logits(IDS)
    error = row_errors(ours, logits_of(folder)).median()
    assert error < 0.02 < row_errors(ours, unscaled).median() / 3


def test_past_its_original_length_longrope_turns_a_token_by_how_it_came():
    """Which is why such a bundle's context ends there."""
    from transformers.models.qwen3_next.modeling_qwen3_next import Qwen3NextRotaryEmbedding

    rope = PLAIN["rope_parameters"] | LONGROPE | {ORIGINAL: 64}
    theirs = Qwen3NextRotaryEmbedding(transformers.Qwen3NextConfig(rope_parameters=rope))
    alone, inside, past = (theirs(torch.ones(1), torch.arange(n)[None])[0] for n in (9, 64, 65))
    assert torch.equal(alone, inside[:, :9]) and not torch.allclose(alone, past[:, :9], atol=0.1)


def test_a_config_whose_theta_transformers_would_lose_is_refused():
    text = NEXT_80B.to_transformers() | {"rope_scaling": AS_ON_THE_CARD}
    theirs = transformers.AutoConfig.for_model(**copy.deepcopy(text))
    assert theirs.rope_parameters["rope_theta"] == 10_000 != NEXT_80B.rope_theta
    for stored in (text, {"text_config": text}):
        with pytest.raises(Error, match=r"has both.*Move rope_scaling's settings"):
            parse_config(stored, "config.json")


@pytest.mark.parametrize("family", ["qwen3_next", "qwen3_5_text", "qwen3_5_moe_text"])
@pytest.mark.parametrize("given", [{}, {"num_hidden_layers": 8, "hidden_size": 512}])
def test_sizes_that_a_config_omits_are_transformers(family, given):
    stored = {"model_type": family, **given}
    theirs = transformers.AutoConfig.for_model(**stored).to_dict()
    assert parse_config(stored, "config.json") == parse_config(theirs, "config.json")


@pytest.mark.filterwarnings("ignore:`rope_scaling` is deprecated")
def test_scaling_outside_the_text_config_has_no_effect():
    text = json.loads((qwen_models.checkpoint("flat") / "config.json").read_text())["text_config"]
    stored = {"model_type": "qwen3_5_moe", "text_config": text, "rope_scaling": AS_ON_THE_CARD}
    stored["max_position_embeddings"] = 262144  # Without it, transformers fails.
    config = parse_config(stored, "config.json")
    assert "has no effect" in next(notes_on_rope(stored))
    theirs = transformers.AutoConfig.for_model(**stored).get_text_config().rope_parameters
    assert (config.rope_scaling, theirs["rope_type"]) == (None, "default")
    assert config.rope_theta == theirs["rope_theta"]


def resaved(folder, rename=str, extra=()):
    original = qwen_models.checkpoint("flat")
    tensors = {rename(key): x for key, x in load_file(original / "model.safetensors").items()}
    writers.save(folder / "model.safetensors", tensors | {key: torch.ones(2) for key in extra})
    shutil.copy(original / "config.json", folder)
    return open_source(str(folder))


@pytest.mark.parametrize(
    "rename",
    [
        lambda key: f"_orig_mod.{key}",
        lambda key: f"base_model.model.{key}",
        lambda key: key.replace("model.language_model.", ""),
        lambda key: key.replace("language_model.", "language_model." * 3),
        lambda key: key.replace(".mlp.", "._checkpoint_wrapped_module.mlp."),
    ],
    ids=["compiled", "peft", "bare", "nested", "recomputed"],
)
def test_keys_behind_a_wrapper(tmp_path, rename):
    ours, expected = resaved(tmp_path, rename), open_source(str(qwen_models.checkpoint("flat")))
    assert ours.skipped == expected.skipped
    for key in expected.weights.shapes:
        assert torch.equal(ours.weights.tensor(key), expected.weights.tensor(key))


def test_what_the_model_never_reads_is_left_out_wherever_it_is(tmp_path):
    attention = "model.language_model.layers.3.self_attn"
    unread = ["model.language_model.visual.merger.norm.weight", "model.mtp.norm.weight"]
    unread += [f"{attention}.{x}" for x in ("rotary_emb.inv_freq", "k_scale", "v_proj.v_scale")]
    assert len(resaved(tmp_path, extra=[*unread, "v_head.summary.weight"]).skipped) == 2 + 6
    for key in (f"{attention}.q_proj.bias", "adapter.layers.3.q_proj.lora_A.weight"):
        with pytest.raises(Error, match=f"holds {key}"):
            resaved(tmp_path, extra=[key])


@pytest.mark.parametrize("unused", [(), ("input_scale",)], ids=len)
def test_fp8_attention_beside_nvfp4_experts_as_nvidia_releases_qwen3_6(tmp_path, unused):
    """The configs are shaped like the copies in github.com/ai-dynamo/aiconfigurator.

    Only `quantized_layers` says that the experts are W4A16. `config_groups` gives them four-bit
    activations, and such checkpoints may hold a scale for those.
    """
    original, tensors, listed = qwen_models.checkpoint("next"), {}, {}
    for file in original.glob("*.safetensors"):
        tensors |= load_file(file)
    for key in [x for x in tensors if x.endswith(("proj.weight", "qkvz.weight", "head.weight"))]:
        layer, settings = key.removesuffix(".weight"), {"quant_algo": "FP8"}
        if "attn" in key:
            codes, scale, _ = writers.fp8_comfyui(tensors[key]).values()
            parts = {"weight": codes, "weight_scale": scale, "input_scale": torch.tensor(0.1)}
        else:
            parts = writers.modelopt(tensors[key]).items()
            parts = {k: x for k, x in parts if k != "input_scale" or k in unused}
            settings = {"quant_algo": "W4A16_NVFP4", "group_size": 16}
        if layer.endswith(("k_proj", "v_proj")):
            parts[f"{layer[-6]}_scale"] = torch.tensor(1.0)
        tensors |= {f"{layer}.{name}": x for name, x in parts.items()}
        listed[re.sub(r"(?<=\.experts)\..*", "", layer)] = settings
    writers.save(tmp_path / "model.safetensors", tensors)
    groups = {}
    for index, (bits, kind) in enumerate([(8, "FP8"), (4, "W4A16_NVFP4")]):
        sides = {x: {"num_bits": bits, "type": "float"} for x in ("input_activations", "weights")}
        targets = [layer for layer, x in listed.items() if x["quant_algo"] == kind]
        groups[f"group_{index}"] = sides | {"targets": targets}
    producer, left_out = {"producer": {"name": "modelopt"}}, ["mtp.layers.0*", "mtp*"]
    mixed = {"quant_algo": "MIXED_PRECISION", "quantized_layers": listed}
    repeated = {"quant_method": "modelopt", "config_groups": groups, "ignore": left_out}
    shutil.copy(original / "config.json", tmp_path)
    edit_json(tmp_path / "config.json", quantization_config=producer | mixed | repeated)
    settings = mixed | {"kv_cache_quant_algo": "FP8", "exclude_modules": left_out}
    content = producer | {"quantization": settings}
    (tmp_path / "hf_quant_config.json").write_text(json.dumps(content))

    source, plain = open_source(str(tmp_path)), open_source(str(original)).weights
    source.fetch()
    assert source.stored.convention == "modelopt" and len(source.skipped) == 2
    layers = calibrate(choose_layers(source.weights, Options("nvfp4", "fp8")), source.weights)
    for name, layer in layers.items():
        assert layer.weight_format == ("fp8" if "attn" in name else "nvfp4") and not layer.rounded
        assert layer.input_bound == (pytest.approx(44.8) if "attn" in name else None)
        assert layer.rounds_inputs == ("attn" in name or "shared_expert" in name)
        key = f"{name}.weight"
        assert row_errors(source.weights.tensor(key), plain.tensor(key)).mean() < 0.11


def test_the_older_names_of_the_kinds_of_layer():
    stored = NEXT_80B.to_transformers() | {"layer_types": (3 * ["mamba"] + ["attention"]) * 12}
    ours = parse_config(stored, "config.json").to_transformers()["layer_types"]
    assert ours == transformers.AutoConfig.for_model(**stored).layer_types


def test_the_config_of_qwen3_next_implies_the_tensors_that_nvidia_released():
    """The counts are of its revision 8fb2682f, as github.com/6ixLabs-AI/dgpp records them."""
    stored = {k: x for k, x in NEXT_80B.to_transformers().items() if k != "rope_parameters"}
    stored |= scaled(None, partial_rotary_factor=0.25, intermediate_size=5120, dtype="bfloat16")
    four_bits = {"dynamic": False, "num_bits": 4, "type": "float", "group_size": 16}
    group = {"weights": four_bits, "input_activations": four_bits, "targets": ["Linear"]}
    stored["quantization_config"] = {"config_groups": {"group_0": group}, "ignore": ["lm_head"]}
    config = parse_config(stored, "config.json")
    check_kernel_limits(config)
    assert config == NEXT_80B and not list(notes_on_rope(stored))
    shapes = tensor_shapes(config)
    assert shapes["model.layers.0.linear_attn.in_proj_qkvz.weight"] == (12288, 2048)
    assert shapes["model.layers.3.self_attn.q_proj.weight"] == (8192, 2048)
    in_nvfp4 = sum(map(bool, map(re.compile(r"\.(gate|up|down|o|out)_proj").search, shapes)))
    cache_scales, draft_head = 2 * 12, 1553
    assert (in_nvfp4, len(shapes) + 3 * in_nvfp4 + cache_scales + draft_head) == (73_920, 297_728)


def test_the_config_of_qwen3_5_0_8b_as_it_is_released():
    sizes = {"hidden_size": 1024, "intermediate_size": 3584, "vocab_size": 248320, "head_dim": 256}
    sizes |= {"num_hidden_layers": 24, "num_attention_heads": 8, "num_key_value_heads": 2}
    sizes |= {"linear_num_key_heads": 16, "linear_num_value_heads": 16}
    rope = {"rope_type": "default", "rope_theta": 10_000_000, "partial_rotary_factor": 0.25}
    text = sizes | {
        "model_type": "qwen3_5_text",
        "layer_types": (3 * ["linear_attention"] + ["full_attention"]) * 6,
        "rope_parameters": rope | {"mrope_interleaved": True, "mrope_section": [11, 11, 10]},
        "attn_output_gate": True,
        "mamba_ssm_dtype": "float32",
    }
    stored = {"model_type": "qwen3_5", "text_config": text, "tie_word_embeddings": True}
    config = parse_config(stored, "config.json")
    check_kernel_limits(config)
    assert (config.rope_theta, config.rope_scaling, config.tied_head) == (1e7, None, True)
    with torch.device("meta"):
        theirs = transformers.AutoConfig.for_model(**stored).get_text_config()
        parameters = transformers.AutoModelForCausalLM.from_config(theirs).named_parameters()
    shapes = {key: x.shape for key, x in parameters if key != "lm_head.weight"}
    assert tensor_shapes(config) == shapes
