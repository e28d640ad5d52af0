"""TMA descriptors, from a stand-in driver that sets every bit."""

import shutil
import subprocess

import pytest

from tests.support.host_build import ROOT

PROGRAM = r"""
#include <cstdio>
#include <cstring>
#include "device/base/tensor_map.cuh"

static CUresult encode(CUtensorMap* map, ...) {
  std::memset(map, 0xff, sizeof *map);
  return CUDA_SUCCESS;
}
cudaError_t cudaGetDriverEntryPointByVersion(const char*, void** function, unsigned,
                                             unsigned long long, cudaDriverEntryPointQueryResult*) {
  *function = reinterpret_cast<void*>(encode);
  return cudaSuccess;
}

int main() {
  for (const int unit_bytes : {1, 8}) {
    for (const cuuint64_t rows : {1023, 1024}) {
      const CUtensorMap map = thor_trt::encode_tensor_map(
          nullptr, unit_bytes, {128u / unit_bytes, rows}, {16, 1}, CU_TENSOR_MAP_SWIZZLE_NONE);
      std::printf("%d:", int(rows * 128));
      for (int bit = 0; bit < 1024; ++bit) {
        if (!(map.opaque[bit / 64] >> bit % 64 & 1)) std::printf(" %d", bit);
      }
      std::puts("");
    }
  }
}
"""


@pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")
def test_bit_85_alone_is_cleared_and_only_below_128_kib(tmp_path):
    source, program = tmp_path / "maps.cpp", tmp_path / "maps"
    source.write_text(PROGRAM)
    flags = ["-std=c++17", "-I", ROOT / "plugins", "-Xlinker", "--allow-multiple-definition"]
    subprocess.run(["nvcc", *flags, source, "-o", program], check=True)
    assert subprocess.check_output([program], text=True) == "130944: 85\n131072:\n" * 2
