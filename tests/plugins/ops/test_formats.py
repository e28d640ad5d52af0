import ml_dtypes
import numpy as np
import pytest
import torch

from thor_trt import formats

ALL_BF16 = torch.arange(-(2**15), 2**15).short().view(torch.bfloat16).float()
FINITE = ALL_BF16[ALL_BF16.isfinite()]


def test_e2m1_equals_ml_dtypes_on_all_of_bf16():
    expected = FINITE.numpy().astype(ml_dtypes.float4_e2m1fn)
    codes = formats.encode_e2m1(FINITE)
    np.testing.assert_array_equal(codes, expected.view(np.uint8))
    np.testing.assert_array_equal(formats.decode_e2m1(codes), expected.astype(np.float32))


def test_e4m3_equals_ml_dtypes_and_saturates():
    expected = FINITE.numpy().clip(-448, 448).astype(ml_dtypes.float8_e4m3fn)
    np.testing.assert_array_equal(formats.round_to_e4m3(FINITE), expected.astype(np.float32))


@pytest.mark.parametrize(
    ("row", "column", "offset"),
    [(1, 0, 16), (32, 0, 4), (127, 3, 511), (0, 4, 512), (128, 0, 1024)],
)
def test_swizzle_offsets(row, column, offset):
    scales = torch.zeros(130, 7, dtype=torch.int8)
    scales[row, column] = 1
    swizzled = formats.swizzle_scales(scales)
    assert swizzled.shape == (256, 8) and swizzled.flatten().nonzero().tolist() == [[offset]]
    assert torch.equal(formats.unswizzle_scales(swizzled, 130, 7), scales)


def test_the_even_element_is_in_the_low_nibble():
    assert formats.pack_nibbles(torch.tensor([1, 2], dtype=torch.uint8)).item() == 0x21
