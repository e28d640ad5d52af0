"""A Thor has 20 SMs or 12, so its blocks take in turn what Hopper's take side by side."""

import contextlib

import pytest

from tests.plugins.ops import harness, stateful
from tests.plugins.ops.cases import linear_case, named
from tests.plugins.ops.fused_moe_cases import assert_moe_matches, moe_case
from tests.plugins.ops.gated_delta_net_cases import drafts_case
from tests.support.gpu import needs_gpu
from thor_trt import definitions, library
from thor_trt.contracts import GEMV_ROWS
from thor_trt.kernels import abi, native


@contextlib.contextmanager
def sized_for(sms):
    if harness.is_emulated():
        pytest.skip("the emulated library always has 20 SMs")
    limit = abi.load(library.find("kernels")).thor_trt_internal_limit_multiprocessors
    limit(sms)
    try:
        yield
    finally:
        limit(0)


@needs_gpu
@pytest.mark.parametrize("sms", [20, 12])
@pytest.mark.parametrize("tokens", [1, 4, 8, 32])
@pytest.mark.parametrize("weight_format", ["nvfp4", "fp8"])
def test_the_experts_of_a_step(sms, tokens, weight_format):
    op, inputs = moe_case((1, tokens), 2048, 512, 96, device="cuda", expert_format=weight_format)
    tactic = harness.find_tactic(op, "portable")
    with sized_for(sms):
        (y,) = harness.run_guarded(op, inputs, tactic)
    assert_moe_matches(op, inputs, y, tactic.arithmetic)


@needs_gpu
@pytest.mark.parametrize("sms", [20, 12])
@pytest.mark.parametrize(("inputs", "outputs"), [(17408, 5120), (14400, 328), (24576, 1096)])
def test_rows_too_long_for_shared_memory_keep_their_bits(sms, inputs, outputs):
    options = {"weight_format": "nvfp4", "epilogue": "residual", "device": "cuda"}
    op, tensors = rows = linear_case((GEMV_ROWS, 1), inputs, outputs, **options)
    with sized_for(sms):
        (y,) = harness.run_guarded(op, tensors, harness.find_tactic(op, "portable"))
        harness.check_company(rows, "portable")
    harness.assert_close(y, definitions.run(*rows)[0], "bf16", named(*rows)["residual"])


@needs_gpu
@pytest.mark.parametrize("sms", [20, 12])
@pytest.mark.parametrize(("tokens", "accepted"), [(1, 0), (1, 5), (4, 2)])
@pytest.mark.parametrize("value_heads", [32, 48, 64])
def test_deltanet_has_the_whole_cards_bits(sms, tokens, accepted, value_heads):
    op, inputs = drafts_case((tokens,), (accepted,), heads=(16, value_heads), device="cuda")
    expected = harness.run_guarded(op, inputs, native.tactic(op))
    with sized_for(sms):
        actual, in_place = (
            harness.run_guarded(op, inputs, native.tactic(op)),
            stateful.run_in_place((op, inputs)),
        )
    assert all(map(harness.same_bits, [*actual, *in_place], 2 * [*expected]))
