"""CUTLASS's Blackwell kernels are right when emulated, and wrong once a fault is planted."""

import ml_dtypes
import numpy as np
import pytest

from tests.support.emulator.failure import KernelFailure
from tests.support.emulator.programs import PROGRAMS, run
from tests.support.gpu import needs_gpu

TYPES = {16: ml_dtypes.bfloat16, 8: ml_dtypes.float8_e4m3fn, 4: ml_dtypes.float4_e2m1fn}
GEMMS = [f"{precision}_{sms}sm" for precision in ("bf16", "fp8", "nvfp4") for sms in (1, 2)]
SUM_ERROR = 1e-5  # Products are exact, so only FP32's sums round.


def worst_error(actual, expected):
    """Of any element, relative to a typical one. NaN if any is NaN."""
    return np.abs(actual - expected).max() / np.sqrt(np.mean(expected**2))


def tile_scales(scales):
    """cuBLAS's layout, in tiles of 128 rows by 4 scales."""
    padded = np.pad(scales.view(np.uint8), [(0, -len(scales) % 128), (0, -scales.shape[1] % 4)])
    return padded.reshape(len(padded) // 128, 4, 32, -1, 4).transpose(0, 3, 2, 1, 4)


def gemm_error(name, m=656, n=528, k=1376):
    """No size is a whole number of tiles, and K takes every pipeline round more than once."""
    macros = PROGRAMS[name].macros
    random = np.random.default_rng(0)
    exact, data, scales = [], [], []
    for operand, rows in ("A", m), ("B", n):
        values = random.normal(0, 2, (rows, k)).astype(TYPES[macros["BITS"]])
        if "WHOLE" in macros:
            values = random.integers(-128, 128, (rows, k), np.int8)
        exact.append(values.astype(np.float64))
        if macros["BITS"] == 4:
            scale = random.uniform(0.25, 4, (rows, k // 16)).astype(TYPES[8])
            exact[-1] *= scale.astype(np.float64).repeat(16, axis=1)
            scales.append(tile_scales(scale))
            codes = values.view(np.uint8)
            values = codes[:, ::2] | codes[:, 1::2] << 4
        data.append(values if macros[f"{operand}_K_MAJOR"] else values.T)
    result = run(name, (m, n, k), np.full((m, n), np.nan, np.float32), *data, *scales)
    return worst_error(result, exact[0] @ exact[1].T)


def attention_error(name, queries=600, keys=700, heads=2):
    random = np.random.default_rng(0)
    dtype = TYPES[PROGRAMS[name].macros["BITS"]]
    inputs = [random.normal(size=(n, heads, 128)).astype(dtype) for n in (queries, keys, keys)]
    q, k, v = (each.astype(np.float64).swapaxes(0, 1) for each in inputs)
    weights = np.exp(q @ k.swapaxes(1, 2) / np.sqrt(128))
    expected = (weights @ v / weights.sum(-1, keepdims=True)).swapaxes(0, 1)
    blank = np.full(expected.shape, np.nan, np.float16)
    return worst_error(run(name, (queries, keys, heads), blank, *inputs), expected)


@needs_gpu
@pytest.mark.parametrize("name", GEMMS)
def test_gemm(name):
    assert gemm_error(name) < SUM_ERROR


@needs_gpu
def test_a_gemm_of_whole_numbers_is_exact():
    assert gemm_error("int8_1sm") == 0


# The kernel rounds its probabilities to the inputs' type.
@needs_gpu
@pytest.mark.parametrize(("name", "limit"), [("attention_bf16", 0.015), ("attention_fp8", 0.2)])
def test_attention(name, limit):
    assert attention_error(name) < limit


@needs_gpu
@pytest.mark.parametrize("fault", ["wrong_stride", "wrong_scale_layout"])
def test_a_wrong_layout_gives_wrong_numbers(fault):
    assert gemm_error(fault) > 1


@needs_gpu
@pytest.mark.parametrize(
    ("fault", "measure", "reason"),
    [
        ("no_wait_for_result", gemm_error, "(writes this column|loaded the result)"),
        ("no_wait_for_operands", gemm_error, "changed between issue and completion"),
        ("no_wait_for_loads", gemm_error, "no tcgen05.wait::ld"),
        ("no_wait_for_stores", attention_error, "stored an operand with no tcgen05.wait::st"),
    ],
)
def test_a_missing_wait_ends_the_kernel(fault, measure, reason):
    with pytest.raises(KernelFailure, match=f"missing wait: .*{reason}"):
        measure(fault)
