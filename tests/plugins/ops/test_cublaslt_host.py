"""The cuBLASLt tactics' host code, on a fake GPU with a stand-in for the library."""

import ctypes
import json
import os
import re
import shutil
import subprocess
from importlib.metadata import PackageNotFoundError, distribution

import pytest
import torch

from tests.plugins.ops.cases import linear_case, named
from tests.plugins.tensorrt.shapes import NODES, input_shapes
from tests.support import trt_driver
from tests.support.host_build import ROOT, build_cublaslt
from thor_trt import Error
from thor_trt.contracts import FusedLinear
from thor_trt.kernels import native

STREAM = 1234
FIRST, SECOND, FASTEST = 0, 1, 3  # The stand-in's algorithms. The fastest needs rows in fours.
PLAIN, BIAS, GELU = 1, 4, 32
E2M1, E4M3 = 33, 28
QKV = {"shape": (1, 40), "inputs": 128, "outputs": 384, "parts": 3, "weight_format": "nvfp4"}


@pytest.fixture(scope="module")
def compiled(tmp_path_factory):
    return build_cublaslt(tmp_path_factory.mktemp("cublaslt"))


@pytest.fixture
def calls(compiled, tmp_path, monkeypatch):
    """Gives the matmuls since it was last asked. Each test has its own copy, with nothing tuned."""
    path, log = shutil.copy(compiled, tmp_path), tmp_path / "log"
    monkeypatch.setenv("THOR_TRT_FAKE_CAPABILITY", "110")
    monkeypatch.setenv("THOR_TRT_FAKE_CUBLASLT", path)
    monkeypatch.setenv("FAKE_LT_LOG", str(log))
    log.touch()
    with log.open() as lines:
        yield lambda: [json.loads(line) for line in lines.readlines()]
    assert ctypes.CDLL(path).fake_lt_live_objects() == 0


class Layer:
    def __init__(self, host_node, case, tactic="cublaslt"):
        op, inputs = case
        self.node, self.tensors = host_node(op), named(op, inputs)
        self.tactic = next(one for one in self.node.tactics if one.name == tactic)
        views = [native.view(x) for x in inputs]
        self.y = torch.full(self.node.outputs(views)[0][1], torch.nan, dtype=torch.bfloat16)
        size = self.node.workspace_bytes(self.tactic, views)
        self._workspace = torch.empty(size, dtype=torch.uint8)
        self._arguments = views, [native.view(self.y)], self._workspace.data_ptr(), size, STREAM

    def tune(self):
        return self.node.fastest_tactic(*self._arguments)

    def launch(self):
        """Whether cuBLASLt wrote all of y last. Our own stand-ins write zeros."""
        self.node.launch(self.tactic, *self._arguments)
        assert self.y.isfinite().all() and len(self.y.unique()) == 1
        return bool(self.y.any())

    def offsets(self, calls, port):
        start = (self.y if port == "y" else self.tensors[port]).data_ptr()
        return [call[port] - start for call in calls]


@pytest.fixture
def layer(host_node, calls):
    return lambda tactic="cublaslt", **options: Layer(
        host_node, linear_case(**QKV | options), tactic
    )


def test_q_k_and_v_take_a_call_each_and_a_pass_applies_their_scales(layer, calls):
    qkv = layer(norm="modulated")
    assert not qkv.launch()
    made = calls()
    same = {"type": E2M1, "outputs": 128, "rows": 40, "pitch": 384, "stream": STREAM}
    plain = {"epilogue": PLAIN, "alpha": 1, "beta": 0, "algorithm": FIRST}
    assert len(made) == 3 and all(call.items() >= (same | plain).items() for call in made)
    for port, step in ("weight", 128 * 64), ("block_scales", 128 * 8), ("y", 128 * 2):
        assert qkv.offsets(made, port) == [0, step, 2 * step]


@pytest.mark.parametrize(
    ("epilogue", "steps"), [("none", BIAS), ("gelu", BIAS | GELU), ("residual", BIAS)]
)
def test_a_calibrated_layer_leaves_its_epilogue_to_cublaslt(layer, calls, epilogue, steps):
    qkv = layer(has_input_bound=1, epilogue=epilogue)
    assert qkv.launch()
    made = calls()
    assert [call["alpha"] for call in made] == pytest.approx(
        qkv.tensors["global_scales"].tolist(), 1e-4
    )
    expected = (steps, 1, epilogue == "residual")
    assert {(call["epilogue"], call["on_device"], call["beta"]) for call in made} == {expected}
    for port in {"bias", "residual"} & qkv.tensors.keys():
        assert qkv.offsets(made, port) == [0, 256, 512]


@pytest.mark.parametrize("refused", ["epilogues", "late_epilogues"])
@pytest.mark.parametrize("status", ["7", "8", "15"], ids=["invalid", "architecture", "unsupported"])
def test_a_refused_epilogue_gives_a_plain_gemm(layer, calls, monkeypatch, refused, status):
    monkeypatch.setenv("FAKE_LT_STATUS", status)
    monkeypatch.setenv("FAKE_LT_REFUSES", refused)
    monkeypatch.setenv("THOR_TRT_TACTICS", "cublaslt")
    qkv = layer(has_input_bound=1)
    qkv.tune(), calls()
    assert not qkv.launch()
    assert [(call["epilogue"], call["algorithm"]) for call in calls()] == [(PLAIN, FASTEST)] * 3


@pytest.mark.parametrize(
    ("options", "count", "fused"),
    [
        ({"weight_format": "bf16", "epilogue": "residual"}, 1, True),
        ({"weight_format": "bf16", "epilogue": "gated_residual"}, 1, False),
        ({"weight_format": "fp8", "inputs": 16, "has_input_bound": 1}, 3, True),
        ({"outputs": 8, "parts": 1, "has_input_bound": 1, "has_bias": 0}, 1, True),
        ({"outputs": 792, "has_input_bound": 1}, 1, False),  # Parts that are not whole tiles.
        ({"parts": 384, "has_input_bound": 1}, 1, False),
        ({"outputs": 9 * 128, "parts": 9, "has_input_bound": 1}, 1, False),
        ({"shape": (2, 3, 67), "epilogue": "gated_residual", "has_input_bound": 1}, 3, False),
        ({"shape": (1, 8)}, 0, False),  # The GEMV.
    ],
)
def test_every_kind_of_layer_is_served(layer, calls, options, count, fused):
    assert (layer(**options).launch(), len(calls())) == (fused, count)


def test_a_shape_with_no_algorithm_takes_our_own_gemm(layer, calls, monkeypatch):
    monkeypatch.setenv("FAKE_LT_REFUSES", "odd_rows")
    assert not layer(shape=(1, 41), has_input_bound=1).launch() and not calls()


def test_a_plain_call_that_is_invalid_is_an_error(layer, monkeypatch):
    monkeypatch.setenv("FAKE_LT_REFUSES", "odd_rows")
    monkeypatch.setenv("FAKE_LT_STATUS", "7")
    with pytest.raises(Error, match="failed with status 7"):
        layer(shape=(1, 41), has_input_bound=1).launch()


def test_tensors_need_only_the_contracts_alignment(host_node, calls):
    op, inputs = linear_case(**QKV, has_input_bound=1, epilogue="residual")

    def misaligned(x):
        memory = torch.empty(x.nbytes + 512, dtype=torch.uint8)
        start = -memory.data_ptr() % 256 + 16
        return memory[start : start + x.nbytes].view(x.dtype).view(x.shape).copy_(x)

    assert Layer(host_node, (op, list(map(misaligned, inputs)))).launch()


def test_a_shape_is_tuned_once_and_never_in_a_launch(layer, calls, monkeypatch):
    def algorithms(rows, **options):
        layer(shape=(1, rows), **options).launch()
        return [call["algorithm"] for call in calls()]

    monkeypatch.setenv("THOR_TRT_TACTICS", "cublaslt")
    assert algorithms(40) == [FIRST] * 3
    with monkeypatch.context() as capture:
        capture.setenv("THOR_TRT_FAKE_CAPTURE", "1")
        assert layer().tune().name == "cublaslt" and not calls()
    qkv = layer()
    qkv.tune()
    timed = calls()
    assert {call["algorithm"] for call in timed} == {FIRST, SECOND, FASTEST}
    assert STREAM not in {call["stream"] for call in timed} and qkv.y.isnan().all()
    assert layer(shape=(1, 64)).tune() and not calls()

    assert algorithms(40) == algorithms(64) == [FASTEST] * 3
    assert algorithms(41) == algorithms(68) == algorithms(40, inputs=192) == [FIRST] * 3


def test_the_workspace_for_all_tactics_lets_cublaslt_race(layer, calls, monkeypatch):
    monkeypatch.setenv("THOR_TRT_TACTICS", "sm110,cublaslt")
    qkv = layer()
    views, _, _, size, _ = qkv._arguments
    assert qkv.node.workspace_bytes(None, views) == size
    assert qkv.tune().name == "sm110"  # It takes fewer launches.
    assert FASTEST in {call["algorithm"] for call in calls() if call["stream"] == STREAM}


@pytest.mark.parametrize("name", ["linear-bf16", "linear-fp8", "linear-nvfp4"])
def test_an_engine_tunes_when_its_shapes_are_announced(calls, name):
    op, gpu = NODES[name], trt_driver.Host(trt_driver.built_folder(), THOR_TRT_TACTICS="cublaslt")
    shapes = input_shapes(op, (2, 5, 4))
    plan = gpu.build(op, [[shapes] * 3])
    calls()
    gpu.run(plan, [shapes])
    made = calls()
    assert (made[0]["algorithm"], made[-1]["algorithm"]) == (FIRST, FASTEST)
    assert made[0]["stream"] != made[-1]["stream"]


def standing(host_node, name):
    standings = host_node(FusedLinear("nvfp4")).standings()
    return next((one.state, one.reason) for one in standings if one.tactic.name == name)


def test_thor_must_check_it_first(host_node, calls):
    assert standing(host_node, "cublaslt")[0] == "unchecked"


def test_a_verdict_holds_for_one_version_of_cublaslt(host_node, calls, monkeypatch, tmp_path):
    monkeypatch.setenv("THOR_TRT_CACHE_DIR", str(tmp_path))
    node = host_node(FusedLinear("nvfp4"))
    for one in node.standings():
        if one.state == "unchecked":
            node.store_verdict(one.tactic, True, "")
    assert standing(host_node, "cublaslt")[0] == "offered"
    monkeypatch.setenv("FAKE_LT_VERSION", "130100")
    assert standing(host_node, "cublaslt")[0] == "unchecked"
    assert node.best_tactic().name == "sm110"


@pytest.mark.parametrize(
    ("variable", "value", "reason"),
    [
        ("THOR_TRT_FAKE_CUBLASLT", "libmissing.so", "did not load .libmissing.so: cannot open"),
        ("THOR_TRT_FAKE_CUBLASLT", "libm.so.6", "libm.so.6 has no cublasLtCreate"),
        ("FAKE_LT_REFUSES", "fp4", "has no NVFP4 GEMM for this GPU"),
        ("THOR_TRT_FAKE_CAPABILITY", "100", "needs compute capability 11.0"),
    ],
)
def test_it_is_refused_with_the_reason(host_node, layer, monkeypatch, variable, value, reason):
    monkeypatch.setenv(variable, value)
    state, given = standing(host_node, "cublaslt")
    assert state == "unavailable" and re.search(reason, given)
    with pytest.raises(Error, match=reason):
        layer().launch()


def test_hopper_takes_it_only_by_name_and_widens_nvfp4(host_node, layer, calls, monkeypatch):
    monkeypatch.setenv("THOR_TRT_FAKE_CAPABILITY", "90")
    qkv = layer("cublaslt_sm90", has_input_bound=1)
    assert qkv.tune().name == "sm90" and not calls()
    monkeypatch.setenv("THOR_TRT_TACTICS", "cublaslt_sm90")
    assert qkv.node.best_tactic() == qkv.tactic and qkv.tactic.arithmetic == "w4a8"
    assert qkv.launch()
    made, widened = calls(), 6 * qkv.tensors["global_scales"]
    assert [call["alpha"] for call in made] == pytest.approx(widened.tolist(), 1e-4)
    assert {call["type"] for call in made} == {E4M3}


def test_our_declarations_are_those_of_nvidias_header():
    try:
        header = next(x for x in distribution("nvidia-cublas").files if x.name == "cublasLt.h")
    except PackageNotFoundError:
        pytest.skip("needs nvidia-cublas")
    if not (nvcc := shutil.which("nvcc")):
        pytest.skip("needs nvcc, for CUDA's own headers")
    api = ROOT / "plugins/ops/fused_linear/cublaslt/cublaslt_api"
    constants = re.findall(r"\b(CU\w+) =", api.with_suffix(".h").read_text())
    functions = re.findall(
        r'find\(loaded\.(\w+), "cublasLt\1"', api.with_suffix(".cpp").read_text()
    )
    assert len(constants) > 20 and len(functions) > 10
    command = [
        *(nvcc, "-std=c++17", "-c", "-o", os.devnull, "-Iplugins", f"-I{header.locate().parent}"),
        "-DTHOR_TRT_CONSTANTS=" + "".join(f"SAME({name})" for name in constants),
        "-DTHOR_TRT_FUNCTIONS=" + "".join(f"CALLED_ALIKE({name})" for name in functions),
        "tests/plugins/ops/cublaslt_against_header.cpp",
    ]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
