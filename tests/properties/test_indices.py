"""The kernels' own headers: every tile is visited once, and every index is the definition's."""

import ctypes
import itertools
import subprocess
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.support import host_build
from thor_trt import formats
from thor_trt.contracts import HEAD_WIDTH
from thor_trt.definitions.vsa import source_index

ROOM = 1 << 16


@pytest.fixture(scope="module")
def indices(tmp_path_factory):
    path, source = tmp_path_factory.mktemp("indices") / "indices.so", Path(__file__).parent
    flags = ["-std=c++17", "-shared", "-fPIC", "-I", host_build.ROOT / "plugins"]
    subprocess.run(["c++", *flags, source / "indices.cpp", "-o", path], check=True)
    return ctypes.CDLL(str(path))


@given(
    rows=st.integers(1, 3000),
    columns=st.integers(1, 6000),
    tile=st.tuples(*[st.sampled_from((64, 128, 256))] * 2),
    shards=st.integers(1, 100) | st.just(2**31 - 1),
)
def test_a_gemm_visits_each_tile_once_and_shard_by_shard(indices, rows, columns, tile, shards):
    corners = np.empty((ROOM, 2), np.int32)
    count = indices.tile_corners(rows, columns, *tile, shards, corners.ctypes)
    down, across = range(0, rows, tile[0]), range(0, columns, tile[1])
    width = -(-len(across) // shards) * tile[1]
    expected = sorted(itertools.product(down, across), key=lambda x: (x[1] // width, *x))
    assert list(map(tuple, corners[:count].tolist())) == expected


@given(grid=st.tuples(*[st.integers(1, 21)] * 3))
def test_vsa_slots_hold_the_definitions_tokens(indices, grid):
    tokens = np.empty(ROOM, np.int32)
    tokens = tokens[: indices.vsa_tokens(*grid, tokens.ctypes)]
    assert tokens.tolist() == source_index(grid, "cpu").flatten().tolist()
    assert np.array_equal(np.sort(tokens[tokens >= 0]), np.arange(np.prod(grid)))


@given(tiles=st.integers(1, 4), head=st.integers(0, 3), data=st.data())
def test_an_mxfp8_scale_lies_where_the_swizzle_puts_it(indices, tiles, head, data):
    tokens = tiles * formats.SCALE_TILE_ROWS
    token, channel = (data.draw(st.integers(0, size - 1)) for size in (tokens, HEAD_WIDTH))
    scales = torch.zeros(4 * tokens, HEAD_WIDTH // formats.MXFP8_BLOCK, dtype=torch.int8)
    scales[head * tokens + token, channel // formats.MXFP8_BLOCK] = 1
    offset = formats.swizzle_scales(scales).argmax()
    assert indices.mxfp8_scale_offset(tokens, head, token, channel) == offset
