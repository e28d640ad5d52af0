"""The emulator's checks, one at a time, on calibration/probe.cu."""

import ml_dtypes
import numpy as np
import pytest

from tests.support.emulator.failure import KernelFailure
from tests.support.emulator.programs import run
from tests.support.gpu import needs_gpu

CONVERT, NO_FAULT, LONG_QUEUE, NO_MMA = range(4)
# In the order of the probe's other steps.
REASONS = [
    "matrix descriptor has bits that are reserved",
    "instruction descriptor has bits that are reserved",
    "reaches outside shared memory",
    "not all allocated",
    "cannot reach the lanes",
    r"an unfinished tcgen05.mma or cp writes .* tcgen05.ld.* probe.cu:\d+",
    "changed between issue and completion",
    "deadlock: the mbarrier",
    "ends without freeing",
    "deadlock: too few threads",
    "deadlock: other warps never gave up enough registers",
]


def multiply(step, blocks=1):
    return run("probe", (step, blocks), np.zeros(128, np.float32))


@needs_gpu
def test_more_blocks_than_fit_at_once():
    assert (multiply(NO_FAULT, blocks=2000) == 16).all()


@needs_gpu
def test_one_lane_overfills_the_queue_while_its_warp_waits():
    assert (multiply(LONG_QUEUE) == 16_000).all()


@needs_gpu
def test_tensor_memory_starts_as_nan():
    assert np.isnan(multiply(NO_MMA)).all()


@needs_gpu
@pytest.mark.parametrize(("step", "reason"), list(enumerate(REASONS, NO_MMA + 1)))
def test_a_broken_rule_is_named(step, reason):
    with pytest.raises(KernelFailure, match=reason):
        multiply(step)


@needs_gpu
def test_fp4_conversions_through_nvidias_headers():
    ties = np.arange(-8, 8, 0.25, np.float32)
    values = np.concatenate([ties, np.nextafter(ties, -9), np.nextafter(ties, 9)]).reshape(-1, 8)
    result = run("probe", (CONVERT, len(values)), np.zeros((len(values), 24), np.uint8), values)
    expected = values.astype(ml_dtypes.float4_e2m1fn)
    codes = expected.view(np.uint8)
    packed = codes[:, ::2] | codes[:, 1::2] << 4
    halves = expected.astype(np.float16).view(np.uint8)
    np.testing.assert_array_equal(result, np.hstack([packed, packed, halves]))
