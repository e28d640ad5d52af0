"""Quantised checkpoints from their real writers, held to the weights that they were made from."""

import copy
import functools
import itertools
import json

import pytest
import torch
from safetensors.torch import load_file

from export.qwen.options import Options
from export.qwen.precision import choose_layers
from export.qwen.source import open_source
from export.qwen.tracing import plain_functions
from export.qwen.verify import bundle as verification
from tests.export import writers
from tests.export.editing import edit_tensors
from tests.export.qwen.quantised import (
    ATTENTION,
    DELTA,
    MLP,
    export,
    initializers,
    ports,
    report,
    verify,
    written_by,
)
from tests.support import host_build, qwen_models
from thor_trt import contracts, definitions, formats
from thor_trt.bundle.manifest import read_manifest
from thor_trt.bundle.onnx_files import read_model
from thor_trt.definitions.matmul import decode_weight

NVFP4_ERROR, FP8_ERROR = 0.6, 0.25  # Of the miniature's logits. A misreading gives over 0.8.
IDS = qwen_models.tokens(24)


@functools.cache
def unquantised_logits(variant):
    model = qwen_models.upstream(variant)
    with torch.no_grad(), plain_functions(model):
        return model(torch.tensor([IDS]), use_cache=False).logits[0]


def error_from_unquantised(bundle, variant="next"):
    logits = qwen_models.decoder(bundle, "reference").all_logits(IDS)
    return qwen_models.row_errors(logits, unquantised_logits(variant)).median()


def flat_rows(interleaved):
    """q, k, v and z of the miniature's two groups of heads, each kind together."""
    fields = interleaved.unflatten(0, (2, -1)).split([128, 128, 256, 256], 1)
    return torch.cat([field.flatten(0, 1) for field in fields])


def expert_stack(stored, part):
    names = (f"{MLP}.experts.{i}.{half}_proj.{part}" for i in range(16) for half in ("gate", "up"))
    return torch.cat([torch.atleast_1d(stored[name]) for name in names])


def assert_carried(node, codes, block_scales):
    assert torch.equal(node["weight"], codes.view(torch.int8))
    ours = formats.unswizzle_scales(node["block_scales"], *block_scales.shape)
    assert torch.equal(ours, block_scales.view(torch.int8))


def test_modelopt_nvfp4_as_nvidia_releases_it(tmp_path, capsys):
    """Its input projections are BF16 in Qwen3-Next and FP8 in later models. This has both kinds."""
    import modelopt.torch.quantization as quantization
    from modelopt.torch.export import export_hf_checkpoint

    model, folder, out = (
        qwen_models.upstream("next").bfloat16(),
        tmp_path / "model",
        tmp_path / "out",
    )
    model.config.architectures = [type(model).__name__]
    with torch.no_grad(), plain_functions(model):
        prompt = torch.tensor([qwen_models.tokens(128, 1)])
        recipe = copy.deepcopy(quantization.NVFP4_DEFAULT_CFG)
        recipe["quant_cfg"] += quantization.FP8_KV_CFG["quant_cfg"] + [
            {"quantizer_name": f"*self_attn.?_proj.{x}_quantizer", "cfg": {"num_bits": (4, 3)}}
            for x in ("weight", "input")
        ]
        quantization.quantize(model, recipe, lambda m: m(prompt))
        quantization.disable_quantizer(model, "*in_proj*")
        export_hf_checkpoint(model, export_dir=folder)
    settings = json.loads((folder / "hf_quant_config.json").read_text())["quantization"]
    assert (settings["quant_algo"], settings["kv_cache_quant_algo"]) == ("MIXED_PRECISION", "FP8")
    others = {"mtp.fc.weight": torch.ones(2, 2)}
    edit_tensors(folder / "model.safetensors", lambda tensors: tensors.update(others))

    assert export(out, folder) == 0
    printed = capsys.readouterr().out
    for line in (
        "read as modelopt: its quantization_config names ModelOpt",
        "Routed experts: 192 in nvfp4 carried over bit for bit.",
        "4 in fp8 carried over",
        "15 in nvfp4 carried over bit for bit",
        "2 tensors for a quantised KV cache",
        "1 tensors for multi-token prediction",
        "Activations: 7 layers",
    ):
        assert line in printed
    stored, ours = load_file(folder / "model.safetensors"), initializers(out)
    experts = ports(ours, f"{MLP}.gate_up")
    assert_carried(experts, expert_stack(stored, "weight"), expert_stack(stored, "weight_scale"))
    assert torch.equal(experts["global_scales"], expert_stack(stored, "weight_scale_2"))
    codes = stored[f"{ATTENTION}.o_proj.weight"].view(torch.int8)
    assert torch.equal(ours[f"{ATTENTION}.o_proj.weight"].view(torch.int8), codes)
    calibrated = 2688 * stored[f"{DELTA}.out_proj.input_scale"].item()
    assert ours[f"{DELTA}.out_proj.input_bound"].item() == pytest.approx(calibrated)
    assert read_manifest(out)["options"]["precision"] == "nvfp4"
    assert report(out)[f"{DELTA}.out_proj"] == {"format": "nvfp4", "error": None}
    assert error_from_unquantised(out) < NVFP4_ERROR
    assert verify(out, folder) == 0


def test_compressed_tensors_nvfp4_keeps_its_bits_where_rows_move(tmp_path, capsys):
    folder, out = tmp_path / "model", tmp_path / "out"
    stored = written_by(folder, writers.compressed_tensors, leave_out=())
    assert export(out, folder) == 0
    assert "read as compressed-tensors: it has weight_packed" in capsys.readouterr().out
    ours, qkvz = initializers(out), ports(stored, f"{DELTA}.in_proj_qkvz")
    node = ports(ours, f"{DELTA}.in_proj_qkvz")
    assert_carried(node, flat_rows(qkvz["weight_packed"]), flat_rows(qkvz["weight_scale"]))
    assert torch.allclose(node["global_scales"], 1 / qkvz["weight_global_scale"])
    assert node["input_bound"].item() == pytest.approx(writers.INPUT_BOUND)
    head = ports(stored, "lm_head")
    assert_carried(ports(ours, "lm_head"), head["weight_packed"], head["weight_scale"])
    names = (f"{ATTENTION}.{x}_proj.weight_global_scale" for x in "qqqqkv")
    scales = 1 / torch.cat([stored[name] for name in names])
    assert torch.allclose(ours[f"{ATTENTION}.qkv_proj.global_scales"], scales)
    assert error_from_unquantised(out) < NVFP4_ERROR


def test_the_flag_overrides_the_convention_and_verify_remembers_it(tmp_path, capsys):
    def unmarked(weight):
        return {k: x for k, x in writers.comfyui(weight).items() if k != "comfy_quant"}

    folder, out = tmp_path / "model", tmp_path / "out"
    written_by(folder, unmarked, "dense")
    assert export(out, folder) == 2
    assert "Name its writer with --nvfp4-convention" in capsys.readouterr().err
    assert export(out, folder, "--nvfp4-convention", "ComfyUI", "--dense", "KEEP") == 0
    assert "read as comfyui: --nvfp4-convention says so" in capsys.readouterr().out
    assert report(out)["lm_head"]["format"] == "bf16"
    assert error_from_unquantised(out, "dense") < NVFP4_ERROR
    assert verify(out, folder) == 0


@pytest.mark.parametrize(
    ("writer", "variant", "route", "verified"),
    [
        (writers.fp8_per_channel, "next", "192 in fp8 carried over bit for bit", False),
        (writers.fp8_per_channel, "dense", "13 in fp8 carried over bit for bit", False),
        (writers.fp8_comfyui, "dense", "13 in fp8 carried over bit for bit", False),
        (writers.fp8_blocks_as_qwen, "next", "192 in fp8 rounded a second time", True),
    ],
    ids=lambda value: getattr(value, "__name__", None),
)
def test_fp8(tmp_path, capsys, writer, variant, route, verified):
    folder, out = tmp_path / "model", tmp_path / "out"
    leave_out = ("lm_head", "3.self_attn.k_proj")  # It shares a node with two that are quantised.
    stored = written_by(folder, writer, variant, leave_out[: 1 + (variant == "next")])
    assert export(out, folder, "--dense", "fp8") == 0
    printed = capsys.readouterr().out
    assert route in printed
    if writer is writers.fp8_blocks_as_qwen:
        assert "--precision bf16" in printed
        assert report(out)[f"{MLP}.experts.0.down_proj"]["error"] < 1e-6  # One block a row.
        assert 0.005 < report(out)[f"{DELTA}.in_proj_qkvz"]["error"] < 0.02
    if writer is writers.fp8_per_channel and variant == "next":
        ours, qkvz = initializers(out), ports(stored, f"{DELTA}.in_proj_qkvz")
        decoded = decode_weight(ports(ours, f"{DELTA}.in_proj_qkvz"), "fp8", "exact")
        assert torch.equal(decoded, flat_rows(qkvz["weight"].float() * qkvz["weight_scale"]))
        scales = expert_stack(stored, "weight_scale")[:, 0]
        assert torch.equal(ours[f"{MLP}.gate_up.global_scales"], scales)
    assert error_from_unquantised(out, variant) < FP8_ERROR
    assert not verified or verify(out, folder) == 0


def test_static_scales_reach_the_dual_gemm(tmp_path):
    def calibrated(weight):  # Under transformers' name for it.
        scale = torch.tensor(next(bounds) / 448)
        return writers.fp8_per_channel(weight) | {"activation_scale": scale}

    folder, out, bounds = tmp_path / "model", tmp_path / "out", itertools.count(8)
    stored = written_by(folder, calibrated, "dense")
    larger = 448 * max(stored[f"{MLP}.{x}_proj.activation_scale"].item() for x in ("gate", "up"))
    assert export(out, folder) == 0
    (node,) = (x for x in read_model(out / "decoder.onnx").graph.node if x.name == f"{MLP}.gate_up")
    assert initializers(out)[node.input[-1]].item() == pytest.approx(larger)
    assert verify(out, folder) == 0


def test_another_precision_decodes_first_and_a_bad_scale_is_named(tmp_path, capsys):
    folder, out = tmp_path / "model", tmp_path / "out"
    written_by(folder, writers.modelopt, "dense")
    assert export(out, folder, "--precision", "BF16") == 0
    assert "in bf16 from nvfp4" in capsys.readouterr().out
    assert error_from_unquantised(out, "dense") < NVFP4_ERROR
    key, before = f"{MLP}.down_proj.weight_scale_2", read_manifest(out)
    edit_tensors(folder / "model.safetensors", lambda tensors: tensors[key].neg_())
    assert export(out, folder) == 2
    assert "down_proj.weight has a weight_scale_2 that is negative" in capsys.readouterr().err
    assert read_manifest(out) == before


def test_kept_layers_the_scale_search_and_the_report(tmp_path, capsys):
    keep = ("layers.0.mlp.experts.3=FP8", "*.K_proj", "model.layers.1.mlp.shared_expert.up_proj")
    options = [word for rule in keep for word in ("--keep", rule)]
    model = qwen_models.checkpoint("next")
    assert export(tmp_path, model, *qwen_models.NVFP4, "--scale-search", *options) == 0
    assert "Relative weight error: median 0.08" in capsys.readouterr().out
    layers, plain = report(tmp_path), report(qwen_models.bundle("next", *qwen_models.NVFP4))
    changed = {n: x["format"] for n, x in layers.items() if x["format"] != plain[n]["format"]}
    assert changed == {name: "fp8" for name in layers if f"{MLP}.experts." in name} | {
        name: "bf16"
        for name in layers
        if name.endswith(("q_proj", "k_proj", "v_proj")) or "1.mlp.shared" in name
    }
    expert = "model.layers.2.mlp.experts.5.down_proj"
    assert layers[expert]["error"] < 0.9 * plain[expert]["error"]
    assert all(0.02 < layers[x]["error"] < 0.03 for x in ("lm_head", f"{DELTA}.in_proj_qkvz"))
    assert verify(tmp_path, model) == 0


def as_on_thor(op, inputs, run=definitions.run):
    return run(op, inputs, "w4a4" if isinstance(op, contracts.FusedMoe) else None)


def weight_only(weight):
    return {key: x for key, x in writers.modelopt(weight).items() if key != "input_scale"}


def test_a_weight_only_head_scores_a_prompt_as_it_scores_an_answer(tmp_path):
    folder, ids = tmp_path / "model", qwen_models.tokens(2 * contracts.GEMV_ROWS + 1)
    folder.mkdir()
    written_by(folder, weight_only, leave_out=("attn",))

    def error(out, *options):
        assert export(out, folder, *options) == 0
        assert report(out)["lm_head"]["format"] == "nvfp4"
        scored = qwen_models.decoder(out, "reference").all_logits(ids)[-1]
        return qwen_models.row_errors(
            scored, qwen_models.decoder(out, "reference").predict(ids).logits()
        )

    assert error(tmp_path / "default") < 1e-3
    assert verify(tmp_path / "default", folder) == 0
    assert error(tmp_path / "rounded", "--quantise-activations") > 0.05


def test_weight_only_nvfp4_gets_no_four_bit_activations(tmp_path, monkeypatch, capsys):
    folder, out = tmp_path / "model", tmp_path / "out"
    folder.mkdir()
    written_by(folder, weight_only)
    assert export(out, folder) == 0 and "without their activations" in capsys.readouterr().out
    for name, layer in report(out).items():
        assert layer["format"] == ("nvfp4" if "expert" in name else "fp8")
    ids = qwen_models.tokens(contracts.GEMV_ROWS + 1)
    plain = qwen_models.decoder(out, "reference").all_logits(ids)
    monkeypatch.setattr(definitions, "run", as_on_thor)
    assert (qwen_models.decoder(out, "reference").all_logits(ids) == plain).all()

    of_0_1_0 = Options.of_manifest({"precision": "nvfp4", "dense": "fp8"})
    layers = choose_layers(open_source(str(folder)).weights, of_0_1_0)
    assert of_0_1_0.quantise_activations and layers[f"{DELTA}.out_proj"].weight_format == "nvfp4"
    assert all(layer.rounds_inputs for layer in layers.values())


def test_verify_allows_for_thors_rounding_of_the_experts_inputs(tmp_path, monkeypatch):
    folder, out = tmp_path / "model", tmp_path / "out"
    folder.mkdir()
    written_by(folder, writers.modelopt, leave_out=("lm_head", "attn"))
    assert export(out, folder, "--dense", "keep") == 0
    monkeypatch.setattr(definitions, "run", as_on_thor)
    assert verify(out, folder) == 1  # It is far from what BF16 activations give.
    monkeypatch.setattr(verification, "_quantises_experts_inputs", lambda backend: True)
    assert verify(out, folder) == 0


@pytest.mark.parametrize(
    ("capability", "tactics", "quantises"),
    [(110, "", True), (110, "portable", False), (90, "", False)],
)
def test_verify_asks_the_library_how_experts_round(monkeypatch, capability, tactics, quantises):
    monkeypatch.setenv("THOR_TRT_LIBRARY_DIR", str(host_build.build()))
    monkeypatch.setenv("THOR_TRT_FAKE_CAPABILITY", str(capability))
    monkeypatch.setenv("THOR_TRT_TACTICS", tactics)
    assert verification._quantises_experts_inputs("cuda") == quantises
    assert not verification._quantises_experts_inputs("reference")
