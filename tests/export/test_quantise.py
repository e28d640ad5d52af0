"""The weight quantisers against ModelOpt's, bit for bit."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from modelopt.torch.export.quant_utils import QUANTIZATION_FP8, to_quantized_weight
from modelopt.torch.quantization.qtensor import NVFP4QTensor

from export.rounding import quantise
from thor_trt import formats

TYPES = [torch.bfloat16, torch.float16, torch.float32]
QUANTISERS = [quantise.quantise_fp8, quantise.quantise_nvfp4]


def gaussian(rows, columns, seed=0):
    return torch.randn(rows, columns, generator=torch.Generator().manual_seed(seed))


def with_neighbours(values):
    around = torch.cat([values.nextafter(values * 0), values, values.nextafter(values * 2)])
    return torch.cat([around, -around])


def assert_equals_modelopt(matrix):
    untouched = matrix.clone()
    nvfp4, fp8 = quantise.quantise_nvfp4(matrix), quantise.quantise_fp8(matrix)
    assert torch.equal(matrix, untouched)

    packed, block_scales, global_scale = NVFP4QTensor.quantize(matrix, 16)
    assert nvfp4.global_scale == global_scale.item()
    assert torch.equal(nvfp4.block_scales, block_scales.view(torch.int8))
    assert torch.equal(nvfp4.codes, packed._quantized_data.view(torch.int8))

    scale = matrix.abs().max().float() / 448  # As ModelOpt's checkpoint export computes it.
    assert fp8.global_scale == scale.item()
    codes = to_quantized_weight(matrix, scale, QUANTIZATION_FP8)
    assert torch.equal(fp8.codes, codes.view(torch.int8))


def dequantise(matrix):
    scales = formats.swizzle_scales(matrix.block_scales)
    return formats.decode_nvfp4(matrix.codes, scales) * matrix.global_scale


@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize("threads", [1, 3])
def test_a_matrix_of_several_pieces_and_a_remainder(dtype, threads, monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    assert_equals_modelopt((0.02 * gaussian(1001, 592)).to(dtype))


@pytest.mark.parametrize("dtype", TYPES)
def test_zero_blocks_tiny_blocks_and_signed_zeros(dtype):
    matrix = gaussian(64, 64) * 2.0 ** -torch.arange(64)[:, None]
    matrix[3, 16:32] = 0.0
    matrix[4, :16] = -0.0
    matrix[5, ::3] = -0.0
    matrix[6, :16] = -1e-44
    matrix[0, 0] = 500
    assert_equals_modelopt(matrix.to(dtype))


@pytest.mark.parametrize("dtype", TYPES)
def test_e2m1_ties(dtype):
    ties = with_neighbours(torch.tensor([0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5.0]))
    matrix = torch.zeros(len(ties) + 1, 16)
    matrix[:, 0] = 6  # A block scale of 1...
    matrix[-1, 0] = 6 * 448  # ...and a global scale of 1.
    matrix[:-1, 1] = matrix[:-1, 2] = ties
    assert_equals_modelopt(matrix.to(dtype))
    on_the_tie = dequantise(quantise.quantise_nvfp4(matrix.to(dtype)))[7:14, 1]
    assert on_the_tie.tolist() == [0, 1, 1, 2, 2, 4, 4]


@pytest.mark.parametrize("factor", [1, 6], ids=["as fp8 weights", "as block scales"])
def test_every_e4m3_value_and_tie(factor):
    values = formats.decode_e4m3(torch.arange(127, dtype=torch.uint8))
    ties = with_neighbours((values[1:] + values[:-1]) / 2)
    assert_equals_modelopt(factor * torch.cat([values, ties])[:, None] * torch.linspace(-1, 1, 16))


@pytest.mark.parametrize("dtype", TYPES[:2])
def test_every_finite_16_bit_value(dtype):
    values = torch.arange(-(2**15), 2**15).short().view(dtype)
    assert_equals_modelopt(values[values.isfinite()].view(-1, 16))


@settings(max_examples=60)
@given(
    st.integers(1, 40),
    st.integers(1, 9),
    st.integers(-90, 90),
    st.floats(0, 6),
    st.sampled_from([torch.bfloat16, torch.float32]),
    st.integers(0, 2**31),
)
def test_any_shape_size_and_tail(rows, blocks, exponent, tail, dtype, seed):
    spread = (tail * gaussian(rows, blocks, seed + 1)).exp2().repeat_interleave(16, 1)
    matrix = (gaussian(rows, 16 * blocks, seed) * spread * 2.0**exponent).to(dtype)
    assert_equals_modelopt(matrix)


@pytest.mark.parametrize("size", [0.0, 1e-44, 1e-38])
def test_a_matrix_too_small_for_modelopt_stays_finite(size):
    matrix = size * gaussian(8, 64)
    nvfp4, fp8 = quantise.quantise_nvfp4(matrix), quantise.quantise_fp8(matrix)
    assert nvfp4.global_scale > 0 and fp8.global_scale > 0
    for decoded in (dequantise(nvfp4), formats.decode_e4m3(fp8.codes) * fp8.global_scale):
        assert (decoded - matrix).abs().max() <= matrix.abs().max()


@pytest.mark.parametrize("quantiser", QUANTISERS)
@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize("value", [torch.nan, -torch.nan, torch.inf, -torch.inf])
def test_a_value_that_is_not_finite_is_refused(quantiser, dtype, value):
    matrix = torch.ones(600, 512, dtype=dtype)
    matrix[-1, -1] = value
    with pytest.raises(quantise.NotFinite):
        quantiser(matrix)


@pytest.mark.parametrize("seed", range(8))
def test_the_row_norm_tightly_bounds_the_dequantised_matrix(seed):
    matrix = gaussian(1100, 512, seed)
    matrix[-1 - 150 * seed] *= 2
    quantised = quantise.quantise_nvfp4(matrix)
    bound = torch.tensor(quantise.largest_row_norm(quantised), dtype=torch.float32).item()
    largest = dequantise(quantised).double().norm(dim=1).max().item()
    assert largest <= bound <= largest * 1.0001
