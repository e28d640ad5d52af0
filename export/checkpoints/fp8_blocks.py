"""FP8 with a scale for each 128x128 block, rounded to the kernels' FP8 with one for each row.

A block whose scale is the row's times a power of two keeps its values, and the others move by an
amount that depends on the ratio of the two. So each row takes the scale that moves it least.
"""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor

from export.rounding.quantise import E4M3_VALUES, QuantisedMatrix, encode_e4m3
from thor_trt.formats import E4M3_MAX

FP8_BLOCK = 128

_MANTISSAS = np.arange(8, 16)
_TRIED_IN_AN_OCTAVE = 2 ** np.linspace(0, 1, 64, endpoint=False)
_SMALLEST_SCALE = float(np.finfo(np.float32).smallest_normal)


def rescale_rows(codes: Tensor, block_scales: Tensor, rows: slice) -> QuantisedMatrix:
    """`codes` are the finite E4M3 bytes of `rows`, and `block_scales` the whole matrix's."""
    first = rows.start or 0
    borders = range(FP8_BLOCK - first % FP8_BLOCK, len(codes), FP8_BLOCK)
    scales = block_scales[first // FP8_BLOCK :].double().numpy()
    bands = map(_rescale_band, np.split(codes.numpy(), borders), scales)
    new_codes, row_scales = (torch.from_numpy(np.concatenate(x)) for x in zip(*bands, strict=True))
    return QuantisedMatrix(new_codes.view(torch.int8), 1.0, row_scales=row_scales)


def _rescale_band(codes: np.ndarray, scales: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For rows that share their blocks."""
    rows, columns = codes.shape
    blocks = np.pad(codes, ((0, 0), (0, -columns % FP8_BLOCK))).reshape(rows, -1, FP8_BLOCK)
    values = E4M3_VALUES.take(blocks)
    peaks = E4M3_VALUES.take((blocks & 0x7F).max(0).max(1)) * scales
    scales = np.where(peaks > 0, scales, 0)  # Writers give an empty block any scale.
    least = max(peaks.max() / E4M3_MAX, _SMALLEST_SCALE)
    tried = np.append(2 * np.frexp(scales[scales > 0] / least)[0], _TRIED_IN_AN_OCTAVE) * least

    # A weight's relative error depends only on its block and its three mantissa bits.
    bins = (blocks & 7) + np.arange(0, 8 * rows * len(scales), 8).reshape(rows, -1, 1)
    energies = np.bincount(bins.ravel(), np.square(values).ravel(), 8 * rows * len(scales))
    moved = 16 * np.frexp(np.outer(scales, _MANTISSAS).reshape(-1, 1) / tried)[0]
    squared_errors = np.square(np.round(moved) / np.maximum(moved, 8) - 1)
    costs = energies.reshape(rows, -1) @ (squared_errors * np.square(scales).repeat(8)[:, None])
    chosen = tried[costs.argmin(1)]

    values *= (scales / chosen[:, None]).astype(np.float32)[..., None]
    return encode_e4m3(values).reshape(rows, -1)[:, :columns], chosen.astype(np.float32)
