"""Quantised experts that their writers stack must read as they do one by one."""

import shutil
from types import SimpleNamespace

import pytest
import torch
import transformers
from safetensors.torch import load_file

from export.qwen.source import open_source
from export.qwen.tracing import plain_functions
from tests.export import writers
from tests.export.editing import edit_tensors
from tests.export.qwen.quantised import export, initializers, written_by
from tests.support import qwen_models
from thor_trt import Error

EXPERTS = "model.layers.0.mlp.experts"


def checkpoint(folder, tensors):
    writers.save(folder / "model.safetensors", tensors)
    shutil.copy(qwen_models.checkpoint("next") / "config.json", folder)
    return folder


def assert_same_experts(stacked, one_by_one):
    ours, expected = (open_source(str(folder)).weights for folder in (stacked, one_by_one))
    assert not any(".experts.0." in key for key in load_file(stacked / "model.safetensors"))
    for key in filter(lambda key: ".experts." in key, expected.shapes):
        assert ours.storage(key) == expected.storage(key)
        assert ours.storage(key).weight_format != "bf16"
        assert torch.equal(ours.tensor(key), expected.tensor(key))


@pytest.mark.parametrize("recipe", ["NVFP4_DEFAULT_CFG", "FP8_DEFAULT_CFG"])
def test_modelopt(tmp_path, recipe):
    import modelopt.torch.quantization as quantization
    from modelopt.torch.export import moe_utils

    model = qwen_models.upstream("next").bfloat16()
    tensors, model.model.layers = model.state_dict(), model.model.layers[:1]
    tensors = {key: x for key, x in tensors.items() if not key.startswith(EXPERTS)}
    with torch.no_grad(), plain_functions(model):
        prompt = torch.tensor([qwen_models.tokens(64, 1)])
        quantization.quantize(
            model, getattr(quantization, recipe), lambda m: m(prompt, use_cache=False)
        )
        moe_utils._export_fused_experts_keep_fused(model.get_submodule(EXPERTS), torch.bfloat16)
    for layer in range(4):
        prefix = f"model.layers.{layer}.mlp.experts."
        tensors |= model.get_submodule(EXPERTS).state_dict(prefix=prefix)
    split = moe_utils.split_fused_experts_state_dict(tensors)
    assert_same_experts(checkpoint(tmp_path / "a", tensors), checkpoint(tmp_path / "b", split))


def packed(folder, writer, fuse_gate_up=True):
    from compressed_tensors.entrypoints.convert.converters.moe_expert_packer import MoEExpertPacker

    stored = written_by(folder / "one_by_one", writer)
    packer = MoEExpertPacker.from_pretrained(folder / "one_by_one", fuse_gate_up=fuse_gate_up)
    return checkpoint(folder / "stacked", packer.process(stored)), folder / "one_by_one"


@pytest.mark.parametrize(
    ("writer", "fuse_gate_up"), [(writers.fp8_per_channel, True), (writers.fp8_blocks, False)]
)
def test_compressed_tensors_fp8(tmp_path, writer, fuse_gate_up):
    assert_same_experts(*packed(tmp_path, writer, fuse_gate_up))


def test_compressed_tensors_nvfp4_gives_the_same_bundle(tmp_path):
    for folder in packed(tmp_path, writers.compressed_tensors):
        assert export(tmp_path / f"{folder.name}.out", folder) == 0
    ours, expected = (initializers(tmp_path / f"{x}.out") for x in ("stacked", "one_by_one"))
    assert all(torch.equal(ours[name], tensor) for name, tensor in expected.items())


@pytest.fixture
def by_transformers(tmp_path):
    from transformers.integrations.finegrained_fp8 import Fp8Quantize

    writer = Fp8Quantize(SimpleNamespace(quantization_config=transformers.FineGrainedFP8Config()))
    tensors = qwen_models.upstream("next").bfloat16().state_dict()
    stacks = writer.convert({key: x for key, x in tensors.items() if ".experts." in key})
    return checkpoint(tmp_path / "stacked", tensors | stacks)


def test_transformers_fp8_blocks(tmp_path, by_transformers):
    ours = open_source(str(by_transformers)).weights
    original = open_source(str(qwen_models.checkpoint("next"))).weights
    for key in (f"{EXPERTS}.{x}_proj.weight" for x in ("0.gate", "7.up", "15.down")):
        assert ours.storage(key).in_blocks
        assert 0.02 < qwen_models.row_errors(ours.tensor(key), original.tensor(key)).mean() < 0.03


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("gate_up_proj_scale_inv", lambda x: torch.ones(16, 3, 2), "a gate's and an up's half"),
        ("gate_up_proj_scale_inv", lambda x: x[:8], "implies 16 experts"),
        ("gate_up_proj_scale_inv", lambda x: torch.ones(16, 4, 4), r"shape \[2, 4\]"),
        ("down_proj", lambda x: x.mT.contiguous(), r"\(in model.layers.0.mlp.experts.down_proj\)"),
        ("down_proj", lambda x: x.view(torch.int8), "is stored as I8"),
        ("3.down_proj.weight", lambda x: torch.ones(256, 128), "twice"),
    ],
)
def test_a_stack_that_cannot_be_read_is_named(by_transformers, name, change, message):
    def edit(tensors):
        tensors[f"{EXPERTS}.{name}"] = change(tensors.get(f"{EXPERTS}.{name}"))

    edit_tensors(by_transformers / "model.safetensors", edit)
    with pytest.raises(Error, match=message):
        open_source(str(by_transformers))


@pytest.mark.parametrize("variant", ["next", "flat"])
def test_transposed_stacks_are_refused_as_by_transformers(tmp_path, variant):
    """It turns them only for Qwen3-VL. If this fails, it has learnt to, and so should export."""
    original = qwen_models.checkpoint(variant)
    model = transformers.AutoModelForCausalLM.from_pretrained(original)
    tensors = {k: x.mT if ".experts." in k else x for k, x in model.state_dict().items()}
    writers.save(tmp_path / "model.safetensors", tensors)
    shutil.copy(original / "config.json", tmp_path)
    with pytest.raises(RuntimeError, match="mismatch"):
        transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    with pytest.raises(Error, match=r"experts\.down_proj\).*has shape"):
        open_source(str(tmp_path))
