"""The formats' definitions on every BF16 value, and their layouts at any size."""

import ml_dtypes
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from thor_trt import formats

EVERY_BF16 = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(torch.bfloat16).float()
FINITE = EVERY_BF16[EVERY_BF16.isfinite()]


def rounded(x, dtype):
    """By a library that we did not write."""
    largest = float(ml_dtypes.finfo(dtype).max)
    return torch.from_numpy(x.clamp(-largest, largest).numpy().astype(dtype).astype(np.float32))


def blocks_led_by(largest, size):
    """Each value at the head of a block of smaller ones."""
    return largest[:, None] * torch.cat((torch.ones(1), torch.linspace(-1, 1, size - 1)))


def test_mxfp8_takes_the_least_scale_that_does_not_saturate():
    x = blocks_led_by(FINITE, formats.MXFP8_BLOCK)
    payload, scale_bytes = formats.encode_mxfp8(x)
    scales = scale_bytes.view(torch.uint8).numpy().view(ml_dtypes.float8_e8m0fnu).astype(float)
    scales = torch.from_numpy(scales)
    units = x.double() / scales
    largest = units.abs().amax(1)
    assert (largest <= formats.E4M3_MAX).all()
    assert ((2 * largest > formats.E4M3_MAX) | (scale_bytes[:, 0] == 0)).all()
    expected = rounded(units, ml_dtypes.float8_e4m3fn)
    assert torch.equal(formats.decode_e4m3(payload), expected)
    assert torch.equal(formats.decode_mxfp8(payload, scale_bytes), (expected * scales).float())


def test_nvfp4_is_within_half_a_step_or_saturates():
    x = blocks_led_by(FINITE, formats.NVFP4_BLOCK)
    codes, swizzled = formats.encode_nvfp4(x)
    scales = formats.decode_e4m3(formats.unswizzle_scales(swizzled, len(x), 1))
    assert torch.equal(scales[:, 0], rounded(FINITE.abs() * (1 / 6), ml_dtypes.float8_e4m3fn))
    reachable = x.clamp(-formats.E2M1_MAX * scales, formats.E2M1_MAX * scales)
    half_steps = torch.where(x.abs() > 4 * scales, 1, torch.where(x.abs() > 2 * scales, 0.5, 0.25))
    error = (formats.decode_nvfp4(codes, swizzled) - reachable).abs()
    assert (error <= half_steps * scales * (1 + 1e-6)).all()


@pytest.mark.parametrize(
    "round_trip",
    [formats.round_to_e4m3, lambda x: formats.decode_e2m1(formats.encode_e2m1(x))],
    ids=["e4m3", "e2m1"],
)
def test_rounding_is_monotonic_odd_and_idempotent(round_trip):
    x = EVERY_BF16[~EVERY_BF16.isnan()].sort().values
    y = round_trip(x)
    assert y.isfinite().all() and (y.diff() >= 0).all()
    assert torch.equal(round_trip(-x), -y) and torch.equal(round_trip(y), y)


def test_every_byte_is_a_pair_of_codes():
    data = torch.arange(-128, 128, dtype=torch.int8)
    codes = formats.unpack_nibbles(data)
    assert torch.equal(formats.pack_nibbles(codes), data)
    expected = codes.numpy().view(ml_dtypes.float4_e2m1fn).astype(np.float32)
    assert formats.decode_e2m1(codes).numpy().tobytes() == expected.tobytes()


@given(rows=st.integers(1, 400), columns=st.integers(1, 30))
def test_the_swizzle_is_torchaos_and_can_be_undone(rows, columns):
    from torchao.prototype.mx_formats.utils import to_blocked

    generator = torch.Generator().manual_seed(0)
    scales = torch.randint(1, 128, (rows, columns), generator=generator, dtype=torch.int8)
    swizzled = formats.swizzle_scales(scales)
    assert torch.equal(swizzled.flatten(), to_blocked(scales).flatten())
    assert torch.equal(formats.unswizzle_scales(swizzled, rows, columns), scales)
