"""Holds the counted bytes to the launches of the real host code, and the FLOPs to torch's count."""

import ctypes
import math

import pytest
from torch.utils.flop_counter import FlopCounterMode

from benchmarks import traffic
from tests.costs import graphs
from tests.plugins.ops import cases, fp8_dual_gemm_cases
from tests.support import host_build
from thor_trt import contracts, definitions
from thor_trt.contracts import Fp8DualGemm, FusedLinear, FusedMoe
from thor_trt.costs.counting import THOR, Call, hopper
from thor_trt.costs.graph import _COUNTERS, cost_of, plugin_calls
from thor_trt.kernels import abi

GPUS = {110: THOR, 90: hopper(32 << 20, 20)}  # As tests/support/fake_gpu/gpu.cpp.
SMALL_VECTORS = 0.005  # Scales, modulation and the like, which the count leaves out.
on_both_gpus = pytest.mark.parametrize("capability", GPUS)


@pytest.fixture
def compare(monkeypatch, capability):
    """Nothing is touched, so the tensors can be of full size and need no memory."""
    monkeypatch.setenv("THOR_TRT_FAKE_CAPABILITY", str(capability))
    monkeypatch.setenv("THOR_TRT_FAKE_COUNT_ONLY", "1")
    path = host_build.build() / "libthor_trt_kernels.so"
    bytes_moved = ctypes.CDLL(path).thor_trt_fake_bytes_moved
    bytes_moved.restype = ctypes.c_int64

    def views(ports, shapes):
        def view(port):  # A state shares its address with its next state.
            shape, address = shapes[port], 4096 * len(port.removeprefix("next_"))
            strides = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
            return abi.view(address, ports[port], shape, strides)

        return [view(port) for port in ports]

    def run(op, shapes):
        call = Call(op, {port: shapes[port] for port in op.inputs()}, GPUS[capability])
        node = abi.Node(op, path)
        by_name = {tactic.name: tactic for tactic in node.tactics}
        tactic = by_name.get(f"sm{capability}", by_name["portable"])
        inputs, outputs = views(op.inputs(), call.shapes), views(op.outputs(), call.shapes)
        before = bytes_moved()
        node.launch(tactic, inputs, outputs, 4096, node.workspace_bytes(tactic, inputs), 0)
        moved = bytes_moved() - before
        assert cost_of(call).bytes == pytest.approx(moved, rel=SMALL_VECTORS), op

    return run


def weight(weight_format, outputs, inputs, prefix=""):
    shapes = {
        "weight": (outputs, inputs // 2 if weight_format == "nvfp4" else inputs),
        "block_scales": (-(-outputs // 128) * 128, inputs // 16),
        "global_scales": (1,),
        "bias": (outputs,),
    }
    return {prefix + port: shape for port, shape in shapes.items()}


def test_every_op_is_counted():
    assert set(_COUNTERS) == set(contracts.OPS.values())


@on_both_gpus
def test_a14b(compare):
    for call in plugin_calls(graphs.a14b(), graphs.a14b_step().inputs).values():
        compare(call.op, call.shapes)


@pytest.mark.parametrize("capability", [90])
def test_the_block_that_is_profiled(compare):
    calls = plugin_calls(graphs.a14b(), graphs.a14b_step().inputs)
    exported = {name: call for name, call in calls.items() if name.startswith("blocks.")}
    assert len(list(traffic._block())) == len(exported)
    for name, op, shapes in traffic._block():
        compare(op, shapes)
        twin = exported[f"blocks.0.{name}"]
        ours = Call(op, {port: shapes[port] for port in op.inputs()})
        assert cost_of(ours).activation_bytes == cost_of(twin).activation_bytes


@on_both_gpus
@pytest.mark.parametrize("name", graphs.BUNDLES)
def test_the_miniatures(compare, name):
    model, steps = graphs.miniature(name)
    for step in steps:
        for call in plugin_calls(model, step.inputs).values():
            compare(call.op, call.shapes)


@on_both_gpus
@pytest.mark.parametrize("rows", [1, 8, 9, 30_000])
@pytest.mark.parametrize("shards", [0, 1, 7, 1000])
def test_shards_and_the_gemv(compare, rows, shards):
    for inputs, outputs in (5120, 15360), (8192, 5000):
        x = {"x": (rows, inputs)}
        for weight_format in "bf16", "fp8", "nvfp4":
            op = FusedLinear(weight_format, norm="plain", shards=shards)
            compare(op, x | weight(weight_format, outputs, inputs))
        both = weight("fp8", outputs, inputs, "gate_") | weight("fp8", outputs, inputs, "up_")
        compare(Fp8DualGemm(shards=shards), x | both)


@on_both_gpus
@pytest.mark.parametrize("tokens", [1, 20, 2048, 10_000])
@pytest.mark.parametrize("weight_format", ["fp8", "nvfp4"])
def test_the_experts_of_qwen3_next(compare, weight_format, tokens):
    width, experts, hidden = 2048, 512, 512
    shapes = {"x": (tokens, width), "norm_weight": (width,)}
    shapes |= {"router": (experts, width), "shared_router": (1, width)}
    for prefix, count in ("", experts), ("shared_", 1):
        shapes |= weight(weight_format, count * 2 * hidden, width, f"{prefix}gate_up_")
        shapes |= weight(weight_format, count * width, hidden, f"{prefix}down_")
    compare(FusedMoe(10, 1, weight_format, weight_format), shapes)


@pytest.mark.parametrize(
    "case",
    [
        lambda: cases.linear_case((2, 9), 128, 64),
        cases.ffn_case,
        lambda: fp8_dual_gemm_cases.dual_gemm_case((1, 20), 32, 16),
        lambda: cases.attention_case((1, 1, 16, 16), context_tokens=128, precision="bf16"),
        lambda: cases.projected_attention_case((1, 256), context_tokens=128),
    ],
)
def test_flops_are_those_of_the_definition(case):
    op, inputs = case()
    with FlopCounterMode(display=False) as counter:
        definitions.run(op, inputs, "exact")
    shapes = {port: tuple(x.shape) for port, x in cases.named(op, inputs).items()}
    assert cost_of(Call(op, shapes)).flops == pytest.approx(counter.get_total_flops(), rel=1e-4)
