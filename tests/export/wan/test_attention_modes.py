"""`--attention mxfp8` and `--attention vsa`, from the bundle's nodes to its results."""

import json

import pytest
import torch

import thor_trt
from export.__main__ import main
from export.wan.source import miniature
from export.wan.source.opening import open_source
from export.wan.source.part import Part
from export.wan.source.shapes import tensor_shapes
from export.wan.verify.bundle import Case, random_inputs, relative_error
from export.wan.verify.sparse_blocks import query_block_of
from export.wan.verify.upstream import run_exact
from tests.release import archive
from tests.support import exports
from tests.support.gpu import needs_gpu
from thor_trt import contracts
from thor_trt.bundle.manifest import read_manifest
from thor_trt.bundle.onnx_files import node_attributes
from thor_trt.runtime.eager.backend import read_model

BF16 = ("--precision", "bf16")
VSA, MXFP8 = ("--attention", "vsa"), ("--attention", "mxfp8")
BF16_NOISE = 0.015


def attention_ops(bundle):
    nodes = read_model(bundle / "transformer.onnx").graph.node
    return {
        node.name.removeprefix("blocks.1."): contracts.make_op(node.op_type, node_attributes(node))
        for node in nodes
        if node.name.startswith("blocks.1.attn")
    }


def part_of(variant):
    source = open_source(str(exports.checkpoint(variant)))
    source.fetch()
    return source.parts["transformer"]


def run(bundle, inputs, backend="reference"):
    return torch.from_numpy(thor_trt.load(bundle, backend)["transformer"](**inputs)["sample"])


@pytest.mark.parametrize("precision", ["nvfp4", "bf16"])
def test_key_blocks_are_chosen_for_each_128_queries(precision):
    bundle = exports.bundle("t2v", "--precision", precision)
    assert attention_ops(bundle)["attn1"].query_block == 128
    assert query_block_of(read_model(bundle / "transformer.onnx").graph) == 128


def test_a_bundle_of_an_earlier_release_is_verified_with_its_own_query_blocks():
    graph = read_model(archive.unpacked("0.1.0") / "wan/transformer.onnx").graph
    assert query_block_of(graph) == 256


def test_the_nodes_of_mxfp8():
    bundle = exports.bundle("ti2v", *MXFP8)
    ops = attention_ops(bundle)
    assert list(ops)[:4] == ["attn1.to_qkv", "attn1.norm_rope", "attn1.pack", "attn1"]
    assert ops["attn1.pack"] == contracts.Mxfp8Pack(2, "fused", 0, 256, 512)
    assert ops["attn1"] == contracts.Mxfp8Attention(2)
    assert (ops["attn2"].mode, ops["attn2"].precision) == ("cross", "fp8")
    with pytest.raises(thor_trt.Error, match="no input 'kept_blocks'"):
        run(bundle, {"kept_blocks": 1})


@pytest.mark.parametrize("precision", ["fp8", "bf16"])
def test_the_nodes_of_vsa(precision):
    ops = attention_ops(exports.bundle("fastwan", "--precision", precision, *VSA))
    assert list(ops)[:4] == ["attn1.to_qkvg", "attn1.norm_rope", "attn1.tile", "attn1"]
    assert ops["attn1.tile"] == contracts.Vsa64Tile(2, "fused", 1, 0, 256, 512, 768)
    assert ops["attn1"] == contracts.VsaAttention(2, precision, has_gate=1)
    assert ops["attn2"].precision == precision


def test_a_missing_gate_is_announced(tmp_path, capsys):
    assert main(["wan22", *VSA, "--no-build", "--out", str(tmp_path), "--size", "832x480"]) == 0
    assert "has no to_gate_compress" in capsys.readouterr().out
    assert attention_ops(tmp_path)["attn1"].has_gate == 0


def assert_vsa_is_dense(grid, backend):
    inputs = random_inputs(part_of("ti2v").config, Case(grid, text_tokens=9, batch=1), True)
    dense, vsa = (run(exports.bundle("ti2v", *BF16, *o), inputs, backend) for o in ((), VSA))
    assert relative_error(vsa, dense) < BF16_NOISE


@pytest.mark.parametrize("grid", [(5, 6, 7), (1, 1, 5)])
def test_vsa_with_no_sparsity_and_no_gate_is_dense_attention(grid):
    assert_vsa_is_dense(grid, "reference")


@needs_gpu
@pytest.mark.parametrize("grid", [(5, 6, 7), (1, 1, 5)])
def test_vsa_with_no_sparsity_and_no_gate_is_dense_attention_on_the_gpu(grid):
    assert_vsa_is_dense(grid, "cuda")


def test_sparse_vsa_follows_the_plain_processor(tmp_path):
    """0.7 of 8 tiles keeps 3 when rounded up, and the other mode's rule would keep 1."""
    bundle = exports.editable_copy(exports.bundle("fastwan", *BF16, *VSA), tmp_path / "bundle")
    manifest = read_manifest(bundle)
    manifest["options"]["sparsity"] = 0.7
    (bundle / "manifest.json").write_text(json.dumps(manifest))
    part = part_of("fastwan")
    inputs = random_inputs(part.config, Case((5, 6, 7), text_tokens=9, batch=1), False)
    ours = run(bundle, inputs)

    def typical_error(theirs):  # The median ignores the few tiles that a near tie decides.
        return ((ours - theirs).norm(dim=1) / theirs.norm(dim=1)).median()

    assert typical_error(run_exact(part, inputs, "cpu", vsa_sparsity=0.7)) < BF16_NOISE
    assert typical_error(run_exact(part, inputs, "cpu", vsa_sparsity=0.75)) > 4 * BF16_NOISE
    ungated = miniature.RandomWeights(tensor_shapes(part.config), "transformer", 0)
    without_gate = run_exact(Part(part.config, ungated), inputs, "cpu", vsa_sparsity=0.7)
    assert typical_error(without_gate) > 4 * BF16_NOISE
