"""The multi-token prediction head as the part `drafter`."""

import json
import re
import shutil

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from export.__main__ import main
from export.qwen import miniature
from export.qwen.costs import drafter_costs
from export.qwen.drafter import choose_drafter_layers, drafter_weights
from export.qwen.drafter_graph import build_drafter_plan
from export.qwen.options import Options
from export.qwen.precision import choose_layers
from export.qwen.source import open_source
from export.qwen.tracing import plain_functions
from export.qwen.verify.drafter import run_drafter, run_upstream_drafter
from export.qwen.verify.slots import Pool, compare_drafts
from tests.export import writers
from tests.release import archive
from tests.support import exports, qwen_models
from tests.support.gpu import needs_gpu
from tests.support.qwen_models import BF16, NVFP4, on_each_backend, row_errors, tokens
from thor_trt import cli
from thor_trt.bundle.manifest import read_manifest
from thor_trt.bundle.onnx_files import external_weights, read_model, shared_weights
from thor_trt.runtime.loading import open_backend

EMBEDDING = "model.embed_tokens.weight"


def graphs(options, backend="reference"):
    _, opened = open_backend(qwen_models.bundle("drafting", *options), backend)
    return opened.open("decoder"), opened.open("drafter")


@torch.no_grad()
def composed(source, following, hidden):
    """vLLM's `Qwen3_5MultiTokenPredictor.forward` and head, with transformers' modules."""
    stored = source.config.to_transformers() | {"layer_types": ["full_attention"]}
    config = transformers.AutoConfig.for_model(**stored | {"num_hidden_layers": 1})
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32).eval()
    for key, parameter in model.named_parameters():
        own = key.startswith(("model.layers.", "model.norm."))
        weights, key = (source.drafter, "mtp" + key[5:]) if own else (source.weights, key)
        parameter.data = qwen_models.stacked(weights, key, source.config).float()

    def norm(name, x):
        module = type(model.model.norm)(source.config.width, source.config.epsilon)
        module.weight.data = source.drafter.tensor(f"mtp.pre_fc_norm_{name}.weight").float()
        return module(x)

    embedded = model.model.embed_tokens(torch.tensor(following))
    both = torch.cat((norm("embedding", embedded), norm("hidden", hidden)), 1)
    mixed = both @ source.drafter.tensor("mtp.fc.weight").float().T
    output = model.model(inputs_embeds=mixed[None], use_cache=False).last_hidden_state[0]
    return model.lm_head(output), output


def test_verifys_yardstick_is_that_composition():
    source, hidden = open_source(None), torch.randn(9, 256, generator=torch.Generator())
    ours = run_upstream_drafter(source, tokens(9), hidden)
    for actual, expected in zip(ours, composed(source, tokens(9), hidden), strict=True):
        assert row_errors(actual, expected).max() < 1e-5


@on_each_backend
def test_drafts_are_those_of_transformers_layers(backend):
    ids, checkpoint = tokens(60), qwen_models.checkpoint("drafting")
    model = transformers.AutoModelForCausalLM.from_pretrained(checkpoint, dtype=torch.float32)
    with torch.no_grad(), plain_functions(model):
        hidden = model.model(torch.tensor([ids[:-1]]), use_cache=False).last_hidden_state[0]
    rows, ours = run_drafter(*graphs(BF16, backend), ids, 40)
    expected = composed(open_source(str(checkpoint)), ids[1:], hidden)
    assert len(rows) > 6
    for actual, wanted in zip(ours, expected, strict=True):
        assert row_errors(actual, wanted[rows]).max() < 0.012


@on_each_backend
def test_a_batch_of_ragged_rows_drafts_from_each_ones_last_token(backend):
    _, drafter = graphs(NVFP4, backend)
    ids, lengths = np.reshape(tokens(12), (3, 4)), [2, 0, 4]
    hidden = np.random.default_rng(0).standard_normal((3, 4, 256), np.float32)
    pool, outputs = Pool(drafter, 3, 8), ["logits", "draft_ids", "draft_hidden", "draft_positions"]

    def two_drafts(ids, hidden, lengths, slots):
        inputs = {"input_ids": ids, "hidden": hidden, "positions": [0] * len(ids)}
        first = pool.run(inputs | {"lengths": lengths, "slots": slots}, outputs)
        inputs = dict(zip(inputs, map(first.get, outputs[1:]), strict=True))
        second = pool.run(inputs | {"lengths": np.sign(lengths), "slots": slots}, outputs)
        assert second["draft_positions"].numpy().tolist() == [x + (x > 0) for x in lengths]
        return second["logits"].numpy().astype(np.float32)

    together = two_drafts(ids, hidden, lengths, [2, 2, 0])
    for row in 0, 2:
        own = np.s_[row : row + 1, : lengths[row]]
        alone = two_drafts(ids[own], hidden[own], [lengths[row]], [1])
        assert row_errors(together[row], alone[0]) < 0.01


def test_the_test_head_is_right_often_but_not_always():
    (decoder, drafter), ids = graphs(NVFP4), tokens(61)
    rows, drafts = run_drafter(decoder, drafter, ids, 1)
    logits = qwen_models.Decoder(decoder, 64).all_logits(ids)[[row + 1 for row in rows]]
    assert 0.4 < np.mean(drafts.logits.numpy().argmax(1) == logits.argmax(1)) < 0.95


@pytest.mark.parametrize(
    ("options", "shared"), [(BF16, {EMBEDDING, "lm_head.weight"}), (NVFP4, {EMBEDDING})]
)
def test_shared_weights_are_stored_and_loaded_once(options, shared):
    folder = qwen_models.bundle("drafting", *options)
    manifest, (decoder, drafter) = read_manifest(folder), graphs(options)
    lent, weights = (external_weights(read_model(folder / f"{x}.onnx")) for x in manifest["parts"])
    assert {name for name, x in weights.items() if x["file"] != "drafter.onnx.data"} == shared
    for name in shared:
        assert weights[name] == lent[name] == manifest["parts"]["decoder"]["bindings"][name]
        assert decoder._weights[name] is drafter._weights[name]
    cost = drafter_costs(miniature.CONFIG, Options.of_manifest(manifest["options"]))
    assert manifest["files"]["drafter.onnx.data"] == pytest.approx(cost.stored, rel=0.01)


@pytest.mark.parametrize(
    ("options", "head", "rows"),
    [
        (Options("nvfp4", "nvfp4", drafter=True), "lm_head", 384),
        (Options("fp8", "fp8", drafter=True), "mtp.lm_head", 384),
        (Options("nvfp4", "nvfp4", drafter=True, draft_vocabulary=100), "mtp.lm_head", 100),
    ],
)
def test_a_draft_reads_a_head_in_nvfp4(options, head, rows):
    model = build_drafter_plan(qwen_models.CONFIGS["dense"], options)[0].model
    assert f"{head}.block_scales" in {x.name for x in model.graph.initializer}
    assert (f"{head}.weight" in shared_weights(model)) == (head == "lm_head")
    (logits,) = (x for x in model.graph.output if x.name == "logits")
    assert logits.type.tensor_type.shape.dim[1].dim_value == rows


def test_keep_reaches_the_drafters_layers_by_their_names():
    source = open_source(None)
    options = Options("nvfp4", "fp8", ["mtp.fc_*", "layers.0.mlp.experts=fp8"], drafter=True)
    layers = choose_drafter_layers(source, options, choose_layers(source.weights, options))
    names = ("fc_hidden", "layers.0.self_attn.q_proj", "layers.0.mlp.experts.3.up_proj", "lm_head")
    assert [layers[f"mtp.{x}"].weight_format for x in names] == ["bf16", "fp8", "nvfp4", "nvfp4"]


def verify(folder, backend):
    model = str(qwen_models.checkpoint("drafting"))
    return main(["verify", str(folder), "--model", model, "--backend", backend])


@needs_gpu
def test_verify_passes_on_the_kernels(capsys):
    assert verify(qwen_models.bundle("drafting", *NVFP4), "cuda") == 0
    printed = capsys.readouterr().out
    assert printed.count("ok   the drafter's") == 2
    assert "13 tokens among drafts on cuda: 13 have the bits" in printed


def test_verify_fails_a_damaged_drafter(tmp_path, capsys):
    folder = exports.editable_copy(qwen_models.bundle("drafting", *NVFP4), tmp_path / "bundle")
    place = external_weights(read_model(folder / "drafter.onnx"))["mtp.fc_hidden.global_scales"]
    with (folder / place["file"]).open("r+b") as data:
        data.seek(place["offset"])
        data.write(bytes(place["bytes"]))
    assert verify(folder, "reference") == 1
    printed = capsys.readouterr().out
    assert "FAIL the drafter's hidden state" in printed and printed.count("ok   ") >= 6


def resaved(folder, change):
    shutil.copytree(qwen_models.checkpoint("drafting"), folder)
    tensors = load_file(folder / "model.safetensors")
    change(tensors)
    save_file(tensors, folder / "model.safetensors")
    return str(folder)


@pytest.mark.parametrize("extra", [0, 1], ids=["whole", "beside-a-pruned-model"])
def test_stacked_experts_give_the_same_head_if_they_are_as_many(tmp_path, extra):
    plain = open_source(str(qwen_models.checkpoint("drafting")))

    def stack(tensors):
        for key in [key for key in tensors if key.startswith("mtp.layers.0.mlp.experts")]:
            del tensors[key]
        for key in (f"mtp.layers.0.mlp.experts.{x}_proj" for x in ("gate_up", "down")):
            experts = qwen_models.stacked(plain.drafter, key, plain.config)
            tensors[key] = torch.cat((experts, experts[:extra]))

    drafter = open_source(resaved(tmp_path / "model", stack)).drafter
    assert (drafter is None) == bool(extra)
    assert extra or all(
        torch.equal(drafter.tensor(x), plain.drafter.tensor(x)) for x in plain.drafter.shapes
    )


@pytest.mark.parametrize(
    ("writer", "precision", "rounded"),
    [(writers.modelopt, "nvfp4", False), (writers.fp8_blocks_as_qwen, "fp8", True)],
)
def test_a_quantised_head_keeps_its_format(tmp_path, writer, precision, rounded):
    def quantise(tensors):
        for key in [key for key in tensors if re.match(r"mtp.*(proj|fc)\.weight", key)]:
            parts = writer(tensors.pop(key))
            tensors |= {key.removesuffix("weight") + name: x for name, x in parts.items()}

    source, plain = map(
        open_source, (resaved(tmp_path / "model", quantise), resaved(tmp_path / "plain", len))
    )
    source.fetch()
    layers = choose_drafter_layers(source, Options(precision, "fp8", drafter=True), {})
    for name in "self_attn.q_proj", "mlp.experts.3.down_proj":
        layer = layers[f"mtp.layers.0.{name}"]
        assert (layer.weight_format, layer.rounded) == (precision, rounded)
    ours, expected = (drafter_weights(x, own_head=False) for x in (source, plain))
    for key in expected.shapes:
        assert (ours.tensor(key) - expected.tensor(key)).norm() < 0.12 * expected.tensor(key).norm()


def test_the_bundle_of_the_first_release_takes_drafts_back(capsys):
    graph = open_backend(archive.bundle("qwen"), "reference")[1].open("decoder")
    assert compare_drafts(graph, graph.outputs["logits"].shape[1]), capsys.readouterr().out


def test_a_head_that_lacks_a_tensor_is_left_out_with_the_reason(tmp_path, capsys):
    model = resaved(tmp_path / "model", lambda tensors: tensors.pop("mtp.norm.weight"))
    words = ["qwen3-next", "--model", model, "--dry-run", "--no-build", "--out", f"{tmp_path}/out"]
    assert main(words) == 0
    printed = capsys.readouterr().out
    assert "lacks mtp.norm.weight" in printed and "Drafter:" not in printed
    assert main([*words, "--draft-vocabulary", "128"]) == 2
    assert "needs a multi-token prediction head" in capsys.readouterr().err


def test_the_options_are_checked_and_heeded(tmp_path, capsys):
    words = ["qwen3-next", "--dry-run", "--no-build", "--out", f"{tmp_path}/out"]
    for extra, drafts in ([], True), (["--no-drafter"], False):
        assert main([*words, *extra]) == 0
        assert ("Drafter:" in capsys.readouterr().out) == drafts
    assert main([*words, "--draft-vocabulary", "385"]) == 2
    assert "give 1 to 384 tokens" in capsys.readouterr().err


def test_inspect_counts_a_draft(capsys):
    assert cli.main(["inspect", str(qwen_models.bundle("drafting", *NVFP4)), "--json"]) == 0
    part = json.loads(capsys.readouterr().out)["parts"]["drafter"]
    assert part["plugins"] == {"FusedLinear": 5, "FusedMoe": 1, "GatedAttention": 1}
    assert [x["block"]["unit_bytes"] for x in part["costs"]] == [512, 2048 * 512]
