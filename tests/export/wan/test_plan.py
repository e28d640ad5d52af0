"""The finished graphs: their nodes, their recipes and their results."""

from collections import Counter

import onnx
import pytest
from onnx import TensorProto

from export.surgery.lowering import violations
from export.surgery.plan import Quantised
from export.surgery.weights import export_plan
from export.wan.transformer.graph import build_plan, fuse
from export.wan.verify.bundle import relative_error
from export.wan.verify.standard_graph import Fp32Session
from export.wan.verify.upstream import run_exact
from tests.export.wan import stages
from tests.support import exports
from thor_trt import Error, contracts
from thor_trt.bundle.onnx_files import node_attributes
from thor_trt.contracts import FusedLinear, Nvfp4SplitNFfn, ProjectedAttention, SparseAttention


def plan_of(variant="t2v", blocks=2, precision="nvfp4", plugins=True):
    return build_plan(
        stages.part(variant, blocks).config,
        precision=precision,
        attention="fp8",
        per_frame_timestep=variant == "ti2v",
        plugins=plugins,
    )


def nodes_of_block(model, index):
    """Every node from the one that makes the block's input to the one that makes its output."""
    outputs = [node.output[0] for node in model.graph.node]
    start, end = (outputs.index(f"stream.{i}") + 1 for i in (index, index + 1))
    return model.graph.node[start:end]


def op_of(node):
    return contracts.make_op(node.op_type, node_attributes(node) | {"epsilon": 1e-6})


def shape_of(value):
    return [size.dim_param or size.dim_value for size in value.type.tensor_type.shape.dim]


@pytest.mark.parametrize("variant", ["t2v", "ti2v"])
def test_an_nvfp4_block_is_exactly_its_plugins(variant):
    assert [op_of(node) for node in nodes_of_block(plan_of(variant).model, 1)] == [
        FusedLinear("nvfp4", norm="modulated", shift_row=0, scale_row=1),
        ProjectedAttention(2, "self", gate_row=2, query_block=128),
        FusedLinear("nvfp4"),
        ProjectedAttention(2, "cross"),
        Nvfp4SplitNFfn(),
    ]


@pytest.mark.parametrize("precision", ["fp8", "bf16"])
@pytest.mark.parametrize("variant", ["t2v", "ti2v"])
def test_a_block_is_exactly_its_plugins(variant, precision):
    nodes = nodes_of_block(plan_of(variant, precision=precision).model, 1)
    assert [op_of(node) for node in nodes] == [
        FusedLinear(precision, norm="modulated", shift_row=0, scale_row=1),
        SparseAttention(2, "self", "fp8", key_offset=256, value_offset=512, query_block=128),
        FusedLinear(precision, epilogue="gated_residual", gate_row=2),
        FusedLinear(precision, norm="affine"),
        FusedLinear(precision),
        SparseAttention(2, "cross", "fp8", query_offset=0, key_offset=0, value_offset=256),
        FusedLinear(precision, epilogue="residual"),
        FusedLinear(precision, norm="modulated", epilogue="gelu", shift_row=3, scale_row=4),
        FusedLinear(precision, epilogue="gated_residual", gate_row=5),
    ]


def test_the_embedders_and_head_are_bf16_plugins_and_the_time_mlp_is_fp32():
    graph = plan_of().model.graph
    outside = [n for n in graph.node if n.domain and not n.name.startswith("blocks.")]
    assert [op_of(node).weight_format for node in outside] == ["bf16"] * 4
    types = {tensor.name: tensor.data_type for tensor in graph.initializer}
    gemms = [node for node in graph.node if node.op_type == "Gemm"]
    assert [types[node.input[1]] for node in gemms] == [TensorProto.FLOAT] * 3
    assert not any(node.op_type == "Cast" for node in graph.node)


@pytest.mark.parametrize(
    ("variant", "channels", "timestep"), [("t2v", 16, [1]), ("ti2v", 48, [1, "frames"])]
)
def test_inputs_and_outputs(variant, channels, timestep):
    graph = plan_of(variant).model.graph
    video = (TensorProto.BFLOAT16, [1, channels, "frames", "height", "width"])
    assert {
        value.name: (value.type.tensor_type.elem_type, shape_of(value))
        for value in (*graph.input, *graph.output)
    } == {
        "hidden_states": video,
        "timestep": (TensorProto.FLOAT, timestep),
        "encoder_hidden_states": (TensorProto.BFLOAT16, [1, "text_tokens", 128]),
        "kept_blocks": (TensorProto.INT32, [1]),
        "sample": video,
    }


def test_modulation_has_a_row_per_frame_not_per_token():
    shapes = {value.name: shape_of(value) for value in plan_of("ti2v").model.graph.value_info}
    assert shapes["modulation"] == [1, "frames", 6, 256]
    assert shapes["head_modulation"] == [1, "frames", 1, 256]


@pytest.mark.parametrize("plugins", [True, False])
def test_recipes_read_each_checkpoint_tensor_once(plugins):
    plan = plan_of(blocks=12, plugins=plugins)
    keys = Counter(key for recipe in plan.recipes for key in recipe.keys)
    assert keys == dict.fromkeys(stages.part(blocks=12).weights.shapes, 1)


def test_fused_projections_keep_a_global_scale_each():
    plan = plan_of()
    sizes = {tensor.name: list(tensor.dims) for tensor in plan.model.graph.initializer}
    joined = {
        recipe.keys: sizes[recipe.global_scales]
        for recipe in plan.recipes
        if isinstance(recipe, Quantised) and recipe.weight.startswith("blocks.1.attn")
    }
    assert joined[tuple(f"blocks.1.attn1.to_{x}.weight" for x in "qkv")] == [3]
    assert joined[tuple(f"blocks.1.attn2.to_{x}.weight" for x in "kv")] == [2]


@pytest.mark.parametrize("variant", ["t2v", "ti2v"])
def test_repeated_blocks_equal_diffusers_in_onnxruntime(variant):
    part, (theirs, ours) = stages.part(variant, 3), stages.inputs(variant)
    model, weights = stages.filled(plan_of(variant, 3, plugins=False), part)
    assert [(opset.domain, opset.version) for opset in model.opset_import] == [("", 23)]
    assert relative_error(Fp32Session(model, weights)(ours), run_exact(part, theirs, "cpu")) < 2e-5


def test_the_format_is_chosen_per_layer():
    def format_of(layer):
        if layer.startswith("blocks.1."):
            return "fp8" if "ffn.net.2" in layer else "nvfp4"
        return "nvfp4" if layer.startswith("blocks.2.") else "bf16"

    context = stages.traced(blocks=3, format_of=format_of)
    fuse(context, 3)
    model = export_plan(context.graph).model
    last_two = [[op_of(node) for node in nodes_of_block(model, i)[-2:]] for i in range(3)]
    assert [op.weight_format for op in last_two[0] + last_two[1]] == [
        "bf16",
        "bf16",
        "nvfp4",
        "fp8",
    ]
    assert last_two[2][1] == Nvfp4SplitNFfn()
    exact = run_exact(stages.part(blocks=3), stages.inputs()[0], "cpu")
    assert relative_error(stages.run(context.graph, blocks=3), exact) < 0.2


def test_an_unfused_region_is_named_with_the_reason():
    context = stages.traced(blocks=3)
    attentions = [node for node in context.graph.nodes if node.op == "Attention"]
    next(node for node in attentions if node.name.startswith("blocks.1.")).attrs["is_causal"] = 1
    with pytest.raises(Error, match=r"region at blocks\.1\..*1 Attention(.|\n)*is_causal=1"):
        fuse(context, 3)


def test_a_wrong_count_of_regions_is_an_error():
    with pytest.raises(Error, match="replaced 2 regions, not 3"):
        fuse(stages.traced(blocks=2), 3)


@pytest.mark.parametrize("options", [("--precision", "nvfp4"), ("--no-plugins",)])
@pytest.mark.parametrize("variant", ["t2v", "ti2v"])
def test_onnx_accepts_the_bundle_and_it_holds_no_path(variant, options):
    path = exports.bundle(variant, *options) / "transformer.onnx"
    onnx.checker.check_model(path, full_check=True)
    for private in (str(exports.ROOT), "site-packages", "transformer_wan.py"):
        assert private.encode() not in path.read_bytes()


def first(items, **fields):
    return next(x for x in items if all(getattr(x, key) == value for key, value in fields.items()))


def add_node(model, op, inputs, output):
    model.graph.node.insert(0, onnx.helper.make_node(op, inputs, [output], output))


def add_tensor(model, data_type, sizes):
    model.graph.initializer.append(TensorProto(name="extra", data_type=data_type, dims=sizes))


def drop_attribute(model, name):
    node = first(model.graph.node, op_type="ProjectedAttention")
    node.attribute.remove(first(node.attribute, name=name))


def cast_a_weight(model):
    node = first(model.graph.node, op_type="Nvfp4SplitNFfn")
    add_node(model, "Cast", [node.input[1]], "cast")
    node.input[1] = "cast"


def retype_input(model, name, data_type):
    first(model.graph.input, name=name).type.tensor_type.elem_type = data_type


BROKEN_RULES = {
    "opsets": lambda m: setattr(first(m.opset_import, domain=""), "version", 23),
    "local functions": lambda m: m.functions.add(name="FusedLinear"),
    "is a RMSNormalization": lambda m: add_node(m, "RMSNormalization", ["timestep"], "y"),
    "is a Resize": lambda m: add_node(m, "Resize", ["hidden_states"], "y"),
    "is a Pad": lambda m: add_node(m, "Pad", ["hidden_states", "pads"], "y"),
    "is a ReduceMean in BFLOAT16": lambda m: add_node(m, "ReduceMean", ["hidden_states"], "y"),
    "UINT8": lambda m: add_tensor(m, TensorProto.UINT8, [4]),
    "DOUBLE": lambda m: add_tensor(m, TensorProto.DOUBLE, [4]),
    "empty": lambda m: add_tensor(m, TensorProto.FLOAT, [4, 0]),
    "2^31": lambda m: add_tensor(m, TensorProto.INT8, [2**16, 2**15]),
    "share the input": lambda m: add_node(
        m, "MatMul", first(m.graph.node, op_type="Gemm").input, "y"
    ),
    "holds a path": lambda m: m.graph.node[0].metadata_props.add(value='File "/home/me/a.py"'),
    "lacks plugin_version": lambda m: drop_attribute(m, "plugin_version"),
    "lacks plugin_namespace": lambda m: drop_attribute(m, "plugin_namespace"),
    "between a weight": cast_a_weight,
    "timestep is not FP32": lambda m: retype_input(m, "timestep", TensorProto.BFLOAT16),
    "does not have the tensors": lambda m: retype_input(m, "kept_blocks", TensorProto.INT64),
}


@pytest.mark.parametrize("problem", BROKEN_RULES)
def test_the_checker_finds_each_broken_rule(problem):
    plan = plan_of(blocks=1)
    assert not list(violations(plan))
    BROKEN_RULES[problem](plan.model)
    assert any(problem in found for found in violations(plan))
