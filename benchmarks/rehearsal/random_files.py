"""safetensors files of random weights that take almost no memory, however large they are.

Large tensors of one kind are windows on one pool, which is drawn as the miniatures draw theirs.
"""

from __future__ import annotations

import json
import math
import re
import struct
import zlib
from collections.abc import Callable, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from benchmarks.common.stand_in_hub import Content, Piece
from export.rounding.quantise import quantise_nvfp4
from thor_trt import formats
from thor_trt.contracts import Shape

# What calibration would give as an input's scale. The layers' inputs stay below 64.
INPUT_SCALE = 64 / (formats.E2M1_MAX * formats.E4M3_MAX)

_POOL_ELEMENTS = (1 << 21) - 9  # A prime, so that no two rows of a matrix start at one place.
_LARGEST_DRAWN_WHOLE = 1 << 16
_TYPE_NAMES = {torch.bfloat16: "BF16", torch.float32: "F32"}
_TYPE_ORDER = ("F32", "BF16", "F8_E4M3", "U8")  # As safetensors writes them.
_NUMBER = re.compile(r"\d+")


class Stored(NamedTuple):
    dtype: str
    shape: Shape
    pieces: list[Piece]

    @property
    def size(self) -> int:
        return sum(map(len, self.pieces))


class Nvfp4(NamedTuple):
    codes: Stored
    block_scales: Stored
    global_scale: float


class Pools:
    """`draw` gives random values that suit a key, in any shape. `salt` tells models apart."""

    def __init__(self, draw: Callable[[str, Shape], Tensor], salt: str = "") -> None:
        self._draw, self._salt = draw, zlib.crc32(salt.encode())
        self._floats: dict[tuple[str, Shape], tuple[torch.dtype, memoryview]] = {}
        self._nvfp4: dict[tuple[str, Shape, bool], tuple[memoryview, memoryview, float]] = {}

    def floats(self, key: str, shape: Shape) -> Stored:
        if (count := math.prod(shape)) <= _LARGEST_DRAWN_WHOLE:
            values = self._draw(key, shape)
            return Stored(_TYPE_NAMES[values.dtype], shape, [_bytes_of(values)])
        if (kind := (_NUMBER.sub("", key), shape)) not in self._floats:
            values = self._draw(key, _pool_shape(shape, 1)).flatten()[:_POOL_ELEMENTS]
            self._floats[kind] = values.dtype, _bytes_of(values)
        dtype, pool = self._floats[kind]
        pieces = _window(pool, self._place(key) * dtype.itemsize, count * dtype.itemsize)
        return Stored(_TYPE_NAMES[dtype], shape, pieces)

    def nvfp4(self, key: str, shape: Shape, swizzled: bool) -> Nvfp4:
        """Codes and scales belong together, since export tells the layouts apart by that."""
        rows, columns = shape
        band = formats.SCALE_TILE_ROWS if swizzled else 1  # Rows whose scales lie together.
        if (kind := (_NUMBER.sub("", key), shape, swizzled)) not in self._nvfp4:
            matrix = quantise_nvfp4(self._draw(key, _pool_shape(shape, band)))
            assert matrix.block_scales is not None
            blocks = (
                formats.swizzle_scales(matrix.block_scales) if swizzled else matrix.block_scales
            )
            self._nvfp4[kind] = _bytes_of(matrix.codes), _bytes_of(blocks), matrix.global_scale
        codes, scales, global_scale = self._nvfp4[kind]
        place = self._place(key)

        def stored(dtype: str, pool: memoryview, width: int) -> Stored:
            return Stored(dtype, (rows, width), _window(pool, place * band * width, rows * width))

        return Nvfp4(
            stored("U8", codes, columns // 2),
            stored("F8_E4M3", scales, columns // formats.NVFP4_BLOCK),
            global_scale * (0.9 + 0.2 * place / 2**32),
        )

    def _place(self, key: str) -> int:
        return zlib.crc32(key.encode(), self._salt)


def scalar(value: float) -> Stored:
    return Stored("F32", (), [struct.pack("<f", value)])


def json_file(content: object) -> Content:
    return Content([json.dumps(content, indent=2).encode()])


def tensor_file(tensors: Mapping[str, Stored], metadata: dict[str, str] | None = None) -> Content:
    entries: dict[str, object] = {"__metadata__": metadata} if metadata else {}
    pieces, end = [], 0
    for key in sorted(tensors, key=lambda key: (_TYPE_ORDER.index(tensors[key].dtype), key)):
        tensor = tensors[key]
        offsets = (end, end := end + tensor.size)
        entries[key] = {"dtype": tensor.dtype, "shape": tensor.shape, "data_offsets": offsets}
        pieces += tensor.pieces
    header = json.dumps(entries, separators=(",", ":")).encode()
    header += b" " * (-len(header) % 8)
    return Content([len(header).to_bytes(8, "little") + header, *pieces])


def shards(stem: str, tensors: Mapping[str, Stored], count: int) -> dict[str, Content]:
    """At most `count` files of about one size, and their index."""
    total, done = sum(tensor.size for tensor in tensors.values()), 0
    groups: dict[int, dict[str, Stored]] = {}
    for key, tensor in tensors.items():
        groups.setdefault(done * count // total, {})[key] = tensor
        done += tensor.size
    files: dict[str, Content] = {}
    homes: dict[str, str] = {}
    for number, group in enumerate(groups.values(), 1):
        name = f"{stem}-{number:05}-of-{len(groups):05}.safetensors"
        files[name] = tensor_file(group, {"format": "pt"})
        homes |= dict.fromkeys(group, name.rpartition("/")[2])
    index = {"metadata": {"total_size": total}, "weight_map": homes}
    return files | {f"{stem}.safetensors.index.json": json_file(index)}


def _pool_shape(shape: Shape, band: int) -> Shape:
    rows = min(2 * shape[0], math.ceil(_POOL_ELEMENTS / math.prod(shape[1:])))
    return (rows + -rows % band, *shape[1:])


def _bytes_of(values: Tensor) -> memoryview:
    return values.reshape(-1).view(torch.uint8).numpy().data


def _window(pool: memoryview, start: int, size: int) -> list[Piece]:
    """It goes round the pool as often as it must."""
    first = pool[start % len(pool) :][:size]
    laps, rest = divmod(size - len(first), len(pool))
    return [first, *[pool] * laps, *([pool[:rest]] if rest else [])]
