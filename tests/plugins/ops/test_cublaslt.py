"""The real cuBLASLt: in NVFP4 on Thor, and in FP8 on Hopper. Each takes every weight format."""

import pytest
import torch

from tests.plugins.ops import harness
from tests.plugins.ops.cases import linear_case, with_lora
from tests.support.gpu import needs_gpu
from thor_trt.kernels import native

every_format = pytest.mark.parametrize("weight_format", ["nvfp4", "fp8", "bf16"])


@pytest.fixture
def tactic(monkeypatch):
    name = {(9, 0): "cublaslt_sm90", (11, 0): "cublaslt"}.get(torch.cuda.get_device_capability())
    if not name or harness.is_emulated():
        pytest.skip("needs a Hopper or a Thor, and the library that is not emulated")
    monkeypatch.setenv("THOR_TRT_TACTICS", name)
    return name


def case(weight_format, shape=(1, 300), inputs=768, outputs=768, calibrated=False, **options):
    bound = int(calibrated and weight_format != "bf16")
    options = {"parts": 3, "weight_format": weight_format, "has_input_bound": bound, **options}
    return linear_case(shape, inputs, outputs, device="cuda", **options)


@needs_gpu
@every_format
def test_graph_replay(tactic, weight_format):
    """First, so that cuBLASLt is loaded during a capture."""
    cases = [case(weight_format, calibrated=True, seed=seed) for seed in (0, 1)]
    harness.check_replay(*cases, tactic)


@needs_gpu
@every_format
@pytest.mark.parametrize("calibrated", [False, True])
@pytest.mark.parametrize("epilogue", ["none", "gelu", "residual", "gated_residual"])
def test_epilogues(tactic, weight_format, calibrated, epilogue):
    options = {"calibrated": calibrated, "epilogue": epilogue, "norm": "modulated"}
    harness.check(case(weight_format, (2, 3, 55), per_frame=True, **options), tactic)


@needs_gpu
@every_format
@pytest.mark.parametrize(
    ("rows", "inputs", "outputs", "parts"),
    [
        (1, 256, 768, 3),
        (33, 64, 8, 1),
        (129, 192, 792, 3),
        (65, 256, 512, 512),
        (14040, 1024, 1536, 3),
    ],
)
def test_shapes(tactic, weight_format, rows, inputs, outputs, parts):
    harness.check(case(weight_format, (1, rows), inputs, outputs, parts=parts), tactic)


@needs_gpu
@every_format
@pytest.mark.parametrize("calibrated", [False, True])
def test_the_tuned_algorithm_is_right_and_is_cublaslts(tactic, weight_format, calibrated):
    op, inputs = case(weight_format, (1, 1001), calibrated=calibrated)
    native.run(op, inputs)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        outputs = native.run(op, inputs)
        torch.cuda.synchronize()
    harness.assert_matches(op, inputs, outputs, native.tactic(op).arithmetic)
    on_gpu = torch.autograd.DeviceType.CUDA
    names = [event.name for event in profile.events() if event.device_type == on_gpu]
    ours = [name for name in names if "thor_trt" in name]
    assert len(names) - len(ours) >= (1 if weight_format == "bf16" else 3), names
    assert not any("gemm_portable" in name for name in ours), names
    if tactic == "cublaslt_sm90":  # Thor's release may refuse a bias.
        fused = calibrated or weight_format == "bf16"
        assert any("finish_sums" in name for name in ours) != fused, names


@needs_gpu
@every_format
@pytest.mark.parametrize("calibrated", [False, True])
@pytest.mark.parametrize("epilogue", ["none", "gelu", "residual", "gated_residual"])
def test_a_lora(tactic, weight_format, calibrated, epilogue):
    plain = case(weight_format, calibrated=calibrated, epilogue=epilogue)
    harness.check(with_lora(plain, 72, 0, 8), tactic)
    harness.check(with_lora(plain, 0), tactic)
