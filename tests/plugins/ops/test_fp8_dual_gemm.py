import os
import subprocess
import sys

import pytest
import torch

from tests.plugins.ops import harness
from tests.plugins.ops.fp8_dual_gemm_cases import dual_gemm_case
from tests.support.gpu import needs_gpu
from thor_trt import definitions, formats
from thor_trt.contracts import GEMV_ROWS
from thor_trt.kernels import native


@pytest.fixture(params=[*harness.GEMM_TACTICS, "sm90_128x128", "sm90_128x64"])
def tactic(request):
    harness.require_gpu_for(request.param)
    return request.param


each_format = pytest.mark.parametrize("weight_format", ["fp8", "nvfp4"])


def case(tokens, inputs=1024, outputs=512, **options):
    return dual_gemm_case((1, tokens), inputs, outputs, device="cuda", **options)


@needs_gpu
@each_format
@pytest.mark.parametrize("tokens", [*harness.TOKEN_COUNTS, GEMV_ROWS])
def test_token_counts(tactic, tokens, weight_format):
    op, inputs = case(tokens, outputs=1536, norm="rms", parts=3, weight_format=weight_format)
    (y,) = harness.check((op, inputs), tactic)
    if tokens <= GEMV_ROWS:
        harness.assert_close(y, definitions.run(op, inputs)[0], "bf16")


@needs_gpu
@pytest.mark.parametrize("tokens", [3, 300])
@pytest.mark.parametrize(
    ("form", "inputs", "outputs"),
    [
        *(("fp8", *sizes) for sizes in ((16, 8), (144, 264), (16336, 136))),
        *(("nvfp4", *sizes) for sizes in ((64, 8), (320, 264), (16320, 136))),
    ],
)
def test_widths_with_geglu_biases_and_a_scale_for_each_feature(
    tactic, tokens, form, inputs, outputs
):
    options = {"activation": "gelu", "has_bias": 1, "parts": outputs, "weight_format": form}
    harness.check(case(tokens, inputs, outputs, **options), tactic)


@needs_gpu
@each_format
def test_a_decode_row_ignores_its_company(weight_format):
    options = {"norm": "rms", "weight_format": weight_format, "device": "cuda"}
    rows = dual_gemm_case((GEMV_ROWS, 1), 5120, 4096, **options)
    harness.check_company(rows, "portable")


@needs_gpu
@pytest.mark.parametrize("tokens", [3, 300])
def test_fp8_output_saturates_and_is_within_one_step(tactic, tokens):
    op, inputs = case(tokens, output_format="fp8", has_bias=1)
    (y,) = harness.run_guarded(op, inputs, harness.find_tactic(op, tactic))
    actual, expected = map(formats.decode_e4m3, (y, definitions.run(op, inputs)[0]))
    assert actual.abs().max() == 448 and (actual == expected).float().mean() > 0.9
    torch.testing.assert_close(actual, expected, rtol=1 / 8, atol=4)


def test_a_calibrated_bound_clips_the_rows():
    op, inputs = dual_gemm_case(has_input_bound=1)
    clipped = [inputs[0].clamp(-2, 2), *inputs[1:]]
    assert not torch.equal(inputs[0], clipped[0])
    assert torch.equal(definitions.run(op, inputs)[0], definitions.run(op, clipped)[0])


@needs_gpu
@each_format
def test_a_calibrated_bound(tactic, weight_format):
    harness.check(case(300, norm="rms", has_input_bound=1, weight_format=weight_format), tactic)


@needs_gpu
@each_format
def test_shards_do_not_change_the_bits(tactic, weight_format):
    options = {"outputs": 1800, "weight_format": weight_format}
    results = [harness.check(case(700, shards=n, **options), tactic) for n in (0, 1, 3, 100)]
    assert all(harness.same_bits(results[0][0], other[0]) for other in results)


@needs_gpu
def test_last_rows_past_2_to_the_31_elements(tactic):
    harness.check_last_rows(case(151_200, 64, 15360), tactic)


@needs_gpu
@pytest.mark.parametrize("tokens", [2, 300])
def test_graph_replay(tactic, tokens):
    harness.check_replay(*(case(tokens, norm="rms", seed=seed) for seed in (0, 1)), tactic)


@needs_gpu
def test_run_tunes_outside_a_capture_and_works_inside_one():
    op, inputs = case(100, outputs=640)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = native.run(op, inputs)
    graph.replay()
    for outputs in captured, native.run(op, inputs):
        harness.assert_matches(op, inputs, outputs, "w8a8")


@needs_gpu
def test_a_first_launch_whose_static_and_dynamic_shared_memory_pass_48_kib_only_together():
    """In a process of its own, since any earlier launch of the kernel raises its limit."""
    script = (
        "from tests.plugins.ops.test_fp8_dual_gemm import GEMV_ROWS, case, harness;"
        "harness.check(case(GEMV_ROWS), 'portable')"
    )
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    subprocess.run([sys.executable, "-c", script], env=environment, check=True)
