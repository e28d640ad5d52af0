// e4m3 = round(code * block scale / 6). A block has eight magnitudes, so each thread rounds those
// once and looks its sixteen codes up.
#include "device/base/launch.cuh"
#include "device/base/numbers.cuh"
#include "device/quantise/quantise.h"

namespace thor_trt {
namespace {

constexpr int kThreads = 64;
constexpr int kRows = 4;  // Per thread, for loads in flight. Every weight's rows are a multiple.

__global__ void widen_nvfp4_kernel(const Matrix from, const Matrix to) {
  const int column = (blockIdx.y * kThreads + threadIdx.x) * kNvfp4Block;
  if (column >= from.columns) return;
  const int64_t first_row = blockIdx.x * kRows;
  Words<2> codes[kRows];
  float scales[kRows];
#pragma unroll
  for (int i = 0; i < kRows; ++i) {
    codes[i] = load<Words<2>>(from.data + ((first_row + i) * from.columns + column) / 2);
    scales[i] = e4m3_to_float(block_scale(from, first_row + i, column));
  }
#pragma unroll
  for (int i = 0; i < kRows; ++i) {
    float magnitudes[] = {0, 0.5f, 1, 1.5f, 2, 3, 4, 6};
#pragma unroll
    for (float& magnitude : magnitudes) magnitude *= scales[i];
    const Words<2> table = pack_e4m3<8>(magnitudes, 1 / kWidenedUnit);
    Words<4> bytes;
#pragma unroll
    for (int j = 0; j < 4; ++j) bytes[j] = look_up_e2m1(codes[i][j / 2] >> j % 2 * 16, table);
    store(to.data + (first_row + i) * to.columns + column, bytes);
  }
}

}  // namespace

void widen_nvfp4(const Matrix& nvfp4, const Matrix& e4m3, Stream stream) {
  const dim3 grid(nvfp4.rows / kRows, ceil_div(nvfp4.columns, kThreads * kNvfp4Block));
  launch_kernel(widen_nvfp4_kernel, grid, kThreads, 0, stream, nvfp4, e4m3);
}

}  // namespace thor_trt
