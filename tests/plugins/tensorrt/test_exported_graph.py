"""An exported bundle, as NVIDIA's parser and builder and our adapter see it."""

import dataclasses
import functools
import shutil

import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

from engines import build, builder, graph
from engines.job import Job
from engines.planning import plan_jobs
from tests.support import exports, nvidia, qwen_models, trt_driver
from thor_trt.bundle.onnx_files import external_weights, read_model
from thor_trt.command_line import Size
from thor_trt.models.description import Profile

BUNDLES = {
    "t2v": ("t2v", "--precision", "nvfp4"),
    "ti2v": ("ti2v", "--precision", "nvfp4"),
    "mxfp8": ("ti2v", "--attention", "mxfp8"),
    "vsa": ("fastwan", "--precision", "nvfp4", "--attention", "vsa"),
}
QWEN_PARTS = ("qwen", "drafter")
VAE_PARTS = ("vae_decoder_next", "vae_encoder_first")  # Of TI2V.


@dataclasses.dataclass
class Exported:
    job: Job
    model: onnx.ModelProto
    smallest: dict  # Every tensor's type, by name.
    largest: dict

    @property
    def plugin_nodes(self):
        """One for each different op."""
        nodes = [node for node in self.model.graph.node if node.name in self.job.plugins]
        return list({self.job.plugins[node.name]: node for node in nodes}.values())


@functools.cache
def load(name):
    if name in QWEN_PARTS:
        jobs = plan_jobs(qwen_models.bundle("drafting", *qwen_models.NVFP4), {"max_context": 64})
        first = jobs[QWEN_PARTS.index(name)]
    else:
        bundle = exports.bundle(*BUNDLES.get(name, BUNDLES["ti2v"]))
        jobs = plan_jobs(bundle, {"size": [Size(96, 64)], "frames": 9})
        first = next((job for job in jobs if job.paths.onnx.stem == name), jobs[0])
    model, profile = read_model(first.paths.onnx), first.profiles[0]
    ends = (dict(graph.tensor_types(model, end)) for end in (profile.smallest, profile.largest))
    return Exported(first, model, *ends)


@pytest.fixture(params=[*BUNDLES, *QWEN_PARTS])
def exported(request):
    return load(request.param)


def test_these_bundles_hold_all_of_wans_ops():
    found = {type(op).__name__ for name in BUNDLES for op in load(name).job.plugins.values()}
    assert found == {
        *("FusedLinear", "Nvfp4SplitNFfn", "SparseAttention", "ProjectedAttention"),
        *("QkNormRope", "Mxfp8Pack", "Mxfp8Attention", "Vsa64Tile", "VsaAttention"),
    }


def shape(types, name):
    return graph.static_shape(name, types[name])


def dynamic_value(exported, name):
    ends = zip(shape(exported.smallest, name), shape(exported.largest, name), strict=True)
    dims = [low if low == high else None for low, high in ends]
    return helper.make_tensor_value_info(name, exported.largest[name].tensor_type.elem_type, dims)


def model_of(exported, nodes, outputs):
    """These nodes alone. What other nodes gave them becomes an input."""
    made = {name for node in nodes for name in node.output}
    used = {name for node in nodes for name in node.input if name} - made
    weights = [tensor for tensor in exported.model.graph.initializer if tensor.name in used]
    inputs = sorted(used - {tensor.name for tensor in weights})
    values = ([dynamic_value(exported, name) for name in side] for side in (inputs, outputs))
    return helper.make_model(
        helper.make_graph(nodes, "piece", *values, weights),
        opset_imports=exported.model.opset_import,
        ir_version=exported.model.ir_version,
    )


@pytest.fixture
def folder(exported, tmp_path):
    """Holds the weights, for pieces of the graph."""
    for file in {weight["file"] for weight in external_weights(exported.model).values()}:
        shutil.copy(exported.job.paths.data.with_name(file), tmp_path)
    return tmp_path


def test_graph_avoids_what_tensorrt_is_known_to_mishandle(exported):
    kinds = {kind.tensor_type.elem_type for kind in exported.largest.values()}
    assert TensorProto.INT8 in kinds
    assert not kinds & {TensorProto.UINT8, TensorProto.FLOAT8E4M3FN, TensorProto.DOUBLE}
    for node in exported.plugin_nodes:
        for name in (*node.input, *node.output):
            assert exported.smallest[name].tensor_type.elem_type != TensorProto.BOOL
            assert 0 not in shape(exported.smallest, name)
    products = [node for node in exported.model.graph.node if node.op_type in ("MatMul", "Gemm")]
    assert len({node.input[0] for node in products}) == len(products), "sibling MatMuls"


def test_no_plugin_gets_a_size_that_is_inferred_from_varying_ones(exported):
    """TensorRT gives a plugin bounds on its sizes, and those of a quotient may be loose."""
    whole = exported.model.graph
    free = {
        tensor.name
        for tensor in whole.initializer
        if tensor.data_type == TensorProto.INT64 and -1 in numpy_helper.to_array(tensor)
    }
    loose = set()
    for node in whole.node:
        if loose & {*node.input} or (node.op_type == "Concat" and free & {*node.input}):
            assert node.name not in exported.job.plugins
            loose.update(node.output)
    assert loose or "logits" in exported.largest  # Wan's last reshape is one.


def test_host_builds_and_runs_every_plugin_node(exported):
    host = trt_driver.Host(trt_driver.built_folder(), THOR_TRT_FAKE_CAPABILITY="110")
    for node in exported.plugin_nodes:
        op = exported.job.plugins[node.name]
        ports = dict(zip(op.inputs(), node.input, strict=True))
        low, high = (
            {port: shape(end, name) for port, name in ports.items()}
            for end in (exported.smallest, exported.largest)
        )
        plan = host.build(op, [[low, high, high]])
        assert ["0"] not in host.run(plan, [low, high])["launches"]
        named = {entry.name: entry.s.decode() for entry in node.attribute}
        assert plan.facts["creator"][0][:2] == [named["plugin_version"], named["plugin_namespace"]]


@nvidia.needs_rtx
@pytest.mark.parametrize("owner", ["trt", "builder"], ids=["as-we-load", "as-trtexec-loads"])
def test_parser_delivers_every_attribute(exported, folder, owner):
    built, paths = trt_driver.built_folder(sanitize=False), []
    for node in exported.plugin_nodes:
        paths.append(folder / f"{node.name}.onnx")
        onnx.save(model_of(exported, [node], node.output), paths[-1])
    code = f"""
        logger = trt.Logger(trt.Logger.INTERNAL_ERROR)
        builder = trt.Builder(logger)
        assert {owner}.get_plugin_registry().load_library(sys.argv[1])
        for path in sys.argv[2:]:
            network = builder.create_network(0)
            trt.OnnxParser(network, logger).parse_from_file(path)
    """
    target = built / "libthor_trt_plugins.so"
    done = nvidia.python(nvidia.RTX, code, built / "libtrt_spy.so", *paths, SPY_TARGET=target)

    lines = [line.split() for line in done.stdout.splitlines() if line.startswith("created ")]
    created = {name: dict(item.split("=") for item in text.split(";")) for _, name, text in lines}
    assert created.keys() == {node.name for node in exported.plugin_nodes}
    for name, texts in created.items():
        expected = dataclasses.asdict(exported.job.plugins[name])
        assert {k: type(expected[k])(text) for k, text in texts.items()} == pytest.approx(expected)


@nvidia.needs_rtx
@pytest.mark.parametrize("exported", [*BUNDLES, *QWEN_PARTS, *VAE_PARTS], indirect=True)
def test_builder_accepts_everything_between_the_plugin_nodes(exported, folder, monkeypatch):
    whole = exported.model.graph
    nodes = [node for node in whole.node if node.name not in exported.job.plugins]
    wanted = {name for n in whole.node if n.name in exported.job.plugins for name in n.input}
    wanted |= {value.name for value in whole.output}
    model = model_of(exported, nodes, [name for n in nodes for name in n.output if name in wanted])
    onnx.save(model, folder / "between.onnx")
    ends = (
        {value.name: shape(end, value.name) for value in model.graph.input}
        for end in (exported.smallest, exported.largest)
    )
    piece = dataclasses.replace(
        exported.job,
        paths=dataclasses.replace(exported.job.paths, onnx=folder / "between.onnx"),
        timing_cache=folder / "timing.cache",
        profiles=[Profile("between", *ends)],
        plugins={},
    )
    monkeypatch.setenv("THOR_TRT_BUILDER", "rtx")
    assert build._run_builder(piece, folder, (1, 0)) == 0
    assert len(model.graph.output) >= 3  # The first stream, what the head reads, and a result.
    assert (folder / builder.ENGINE).stat().st_size > 10_000
