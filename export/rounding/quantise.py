"""Weights to NVFP4 and FP8, with the codes and scales that NVIDIA's ModelOpt gives.

Speed comes from the cache: a matrix goes through in pieces small enough for every temporary to
stay there, and each step is one contiguous NumPy loop that vectorises. Threads share the pieces.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from thor_trt import formats
from thor_trt.formats import E2M1_MAX, E4M3_MAX, NVFP4_BLOCK

_Result = TypeVar("_Result")

_PIECE = 1 << 18  # Elements.
_MAX_THREADS = 8  # Each step returns to the interpreter, whose lock they share.
_ERROR_SAMPLE = 1 << 19  # Elements.
# In E4M3 codes from the default scale. Below it the largest weight is clipped; 4 or 5 above, that
# weight lands on the code 4, where the steps are finer.
_SEARCH_STEPS = (-2, -1, 1, 2, 3, 4, 5, 6)
_LARGEST_E4M3_CODE = 126
_SMALLEST_E4M3 = np.float32(2.0**-9)
# ModelOpt divides by zero below this, for an all-zero matrix above all.
_SMALLEST_GLOBAL_SCALE = np.finfo(np.float32).smallest_normal

E4M3_VALUES = formats.decode_e4m3(torch.arange(256, dtype=torch.uint8)).numpy()
_BYTE_VALUES = formats.decode_e2m1(formats.unpack_nibbles(torch.arange(256).byte()[:, None]))
_BYTE_SQUARES = _BYTE_VALUES.square().sum(1).numpy()

# The largest magnitude that rounds to each of the E2M1 codes 0 to 6. Ties go to the even code.
_E2M1_LIMITS = np.array([0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5.0], np.float32)
_E2M1_LIMITS[1::2] = np.nextafter(_E2M1_LIMITS[1::2], np.float32(0))


class NotFinite(ValueError):
    """A tensor holds NaN or infinity."""


@dataclass(frozen=True)
class QuantisedMatrix:
    codes: Tensor  # INT8: [N, K] of E4M3, or [N, K/2] of E2M1 pairs.
    global_scale: float
    block_scales: Tensor | None = None  # INT8 [N, K/16] of E4M3, not yet swizzled.
    row_scales: Tensor | None = None  # FP32 [N], on top of the global scale.


def quantise_fp8(matrix: Tensor, largest_code: float = E4M3_MAX) -> QuantisedMatrix:
    """`matrix` is BF16, FP16 or FP32 [N, K]."""
    values = matrix.reshape(-1)
    global_scale = _global_scale(values, largest_code)
    codes = np.empty(len(values), np.uint8)

    def encode(piece: slice) -> None:
        codes[piece] = encode_e4m3(_widen(values[piece]) / global_scale)

    def look_up(piece: slice) -> None:
        table.take(values[piece].view(torch.uint16).numpy(), out=codes[piece], mode="clip")

    if values.itemsize == 2:  # Few enough values to encode each of them once.
        every_value = torch.from_numpy(np.arange(1 << 16, dtype=np.uint16)).view(values.dtype)
        with np.errstate(all="ignore"):  # Those beyond the matrix's range are never looked up.
            table = encode_e4m3(_widen(every_value) / global_scale)
        _map_pieces(look_up, len(values))
    else:
        _map_pieces(encode, len(values))
    return QuantisedMatrix(_as_int8(codes, len(matrix)), float(global_scale))


def quantise_nvfp4(matrix: Tensor, scale_search: bool = False) -> QuantisedMatrix:
    """`matrix` is BF16, FP16 or FP32 [N, K], with K a multiple of 16."""
    if matrix.shape[1] % NVFP4_BLOCK:
        raise ValueError(f"NVFP4 needs rows of a multiple of {NVFP4_BLOCK}, not {matrix.shape[1]}")
    values = matrix.reshape(-1)
    global_scale = _global_scale(values, E2M1_MAX * E4M3_MAX)
    codes = np.empty(len(values) // 2, np.uint8)
    scales = np.empty(len(values) // NVFP4_BLOCK, np.uint8)

    def encode(piece: slice) -> None:
        wide = _widen(values[piece])
        block_scales = _block_scales(wide, global_scale)
        if scale_search:
            block_scales = _best_block_scales(wide, block_scales, global_scale)
        divisors = E4M3_VALUES.take(block_scales) * global_scale
        codes[piece.start // 2 : piece.stop // 2] = _encode_e2m1_pairs(
            wide / divisors.repeat(NVFP4_BLOCK)
        )
        scales[piece.start // NVFP4_BLOCK : piece.stop // NVFP4_BLOCK] = block_scales

    _map_pieces(encode, len(values))
    rows = len(matrix)
    return QuantisedMatrix(_as_int8(codes, rows), float(global_scale), _as_int8(scales, rows))


def dequantise(matrix: QuantisedMatrix, rows: slice = slice(None)) -> Tensor:
    """In FP32."""
    codes = matrix.codes[rows].numpy().view(np.uint8)
    if matrix.block_scales is None:
        values = E4M3_VALUES.take(codes)
    else:
        scales = E4M3_VALUES.take(matrix.block_scales[rows].numpy().view(np.uint8))
        values = _BYTE_VALUES.numpy().take(codes, axis=0).reshape(len(codes), -1, NVFP4_BLOCK)
        values *= scales[..., None]
    values *= np.float32(matrix.global_scale)
    result = torch.from_numpy(values).flatten(1)
    return result if matrix.row_scales is None else result.mul_(matrix.row_scales[rows, None])


def rounding_error(matrix: QuantisedMatrix, original: Tensor) -> float:
    """Relative L2. Of a large matrix it takes evenly spaced rows, so as not to slow the export."""
    rows = slice(None, None, max(1, original.numel() // _ERROR_SAMPLE))
    exact = original[rows].double()
    return float((dequantise(matrix, rows) - exact).norm() / exact.norm()) if exact.any() else 0.0


def largest_row_norm(matrix: QuantisedMatrix) -> float:
    """An FP32 value that the L2 norm of no row of the dequantised NVFP4 matrix exceeds."""
    assert matrix.block_scales is not None
    codes, scales = (data.numpy().view(np.uint8) for data in (matrix.codes, matrix.block_scales))

    def largest_square(rows: slice) -> float:
        block_squares = _BYTE_SQUARES.take(codes[rows]).reshape(-1, NVFP4_BLOCK // 2)
        squares = np.einsum("ij->i", block_squares) * E4M3_VALUES.take(scales[rows].ravel()) ** 2
        return squares.reshape(-1, scales.shape[1]).sum(1, dtype=np.float64).max()

    largest = max(_map_pieces(largest_square, len(codes), max(1, _PIECE // codes.shape[1])))
    # The sums are exact. The margin covers FP32's rounding of the weights and of the result.
    return math.sqrt(largest) * matrix.global_scale * (1 + 2.0**-20)


def largest_magnitude(values: Tensor) -> float:
    """Raises `NotFinite` where there is none."""
    # Without its sign, a float orders as an integer does, with NaN above all else. So the signed
    # maximum finds the largest positive value, and the unsigned one the largest negative value.
    bits = values.reshape(-1).view(torch.int32 if values.itemsize == 4 else torch.int16).numpy()
    unsigned, no_sign = bits.view(f"u{bits.itemsize}"), np.iinfo(bits.dtype).max

    def largest_in(piece: slice) -> int:
        return max(int(bits[piece].max()), int(unsigned[piece].max()) & no_sign)

    largest = bits.dtype.type(max(_map_pieces(largest_in, len(bits))))
    magnitude = torch.tensor(largest).view(values.dtype).item()
    if not math.isfinite(magnitude):
        raise NotFinite
    return magnitude


def _map_pieces(work: Callable[[slice], _Result], length: int, step: int = _PIECE) -> list[_Result]:
    pieces = [slice(start, min(start + step, length)) for start in range(0, length, step)]
    threads = min(torch.get_num_threads(), _MAX_THREADS, len(pieces))
    if threads == 1:
        return [work(piece) for piece in pieces]
    with ThreadPoolExecutor(threads) as pool:
        return list(pool.map(work, pieces))


def _widen(values: Tensor) -> np.ndarray:
    """Not with torch, which would start threads of its own inside each of ours."""
    if values.dtype == torch.bfloat16:
        return np.left_shift(values.view(torch.uint16).numpy(), 16, dtype=np.uint32).view(
            np.float32
        )
    return values.numpy().astype(np.float32, copy=False)


def _as_int8(data: np.ndarray, rows: int) -> Tensor:
    return torch.from_numpy(data).view(torch.int8).view(rows, -1)


def _global_scale(values: Tensor, largest_code: float) -> np.float32:
    scale = np.float32(largest_magnitude(values)) / np.float32(largest_code)
    return max(scale, _SMALLEST_GLOBAL_SCALE)


def _block_scales(values: np.ndarray, global_scale: np.float32) -> np.ndarray:
    # Overlapping shifts do needless work, but a reduction over 16 elements does not vectorise.
    largest = np.abs(values).view(np.int32)
    for shift in (8, 4):
        largest = np.maximum(largest[:-shift], largest[shift:])
    step = NVFP4_BLOCK
    largest = np.maximum(
        np.maximum(largest[0::step], largest[1::step]),
        np.maximum(largest[2::step], largest[3::step]),
    )
    scales = largest.view(np.float32) / (np.float32(E2M1_MAX) * global_scale)
    scales[scales == 0] = 1
    return encode_e4m3(np.maximum(scales, _SMALLEST_E4M3))


def _best_block_scales(
    values: np.ndarray, defaults: np.ndarray, global_scale: np.float32
) -> np.ndarray:
    """For each block, the nearby scale with the least squared error."""
    # With blocks as columns, a scale broadcasts and the sums run along contiguous rows.
    magnitudes = np.ascontiguousarray(np.abs(values / global_scale).reshape(-1, NVFP4_BLOCK).T)

    def squared_errors(codes: np.ndarray) -> np.ndarray:
        scales = E4M3_VALUES.take(codes)
        scaled = magnitudes / scales
        clipped = np.minimum(scaled, np.float32(E2M1_MAX))
        # Adding 2^22 times the binade rounds to one mantissa bit.
        binades = np.maximum(clipped, np.float32(1)).view(np.int32) & 0x7F800000
        addends = (binades + (22 << 23)).view(np.float32)
        scaled -= (clipped + addends) - addends
        return np.einsum("ij,ij->j", scaled, scaled) * scales**2

    best, least = defaults, squared_errors(defaults)
    for step in _SEARCH_STEPS:
        codes = np.clip(defaults.astype(np.int16) + step, 1, _LARGEST_E4M3_CODE).astype(np.uint8)
        errors = squared_errors(codes)
        best, least = np.where(errors < least, codes, best), np.minimum(errors, least)
    return best


def _encode_e2m1_pairs(values: np.ndarray) -> np.ndarray:
    codes = (values < 0).view(np.uint8) * np.uint8(8)
    magnitudes = np.abs(values, out=values)
    for limit in _E2M1_LIMITS:
        codes += (magnitudes > limit).view(np.uint8)
    pairs = codes.view(np.uint16)
    return (pairs | (pairs >> 4)).astype(np.uint8)


def encode_e4m3(values: np.ndarray) -> np.ndarray:
    """For magnitudes below 464, which round to at most 448. Overwrites `values`.

    Adding 2^20 times a value's binade lets the FPU round it to three mantissa bits, which end up
    at the bottom of the sum. The addend carries the code's exponent field in those same bits.
    """
    signs = np.signbit(values).view(np.uint8) * np.uint8(128)
    magnitudes = np.abs(values, out=values)
    smallest_normal_exponent = 127 - 6
    addends = magnitudes.view(np.int32) >> 23
    np.clip(addends, smallest_normal_exponent, 255, out=addends)
    addends *= (1 << 23) + 8
    addends += (20 << 23) - 8 * smallest_normal_exponent
    magnitudes += addends.view(np.float32)
    return magnitudes.view(np.int32).astype(np.uint8) | signs
