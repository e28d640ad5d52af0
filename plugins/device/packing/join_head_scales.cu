// row scale = the largest head scale; block scale *= head scale / row scale.
//
// A block takes 128 rows, and a thread one row: a word of each swizzled tile, in the tile's order.
#include "device/attention/attention.h"
#include "device/base/launch.cuh"
#include "device/base/numbers.cuh"

namespace thor_trt {
namespace {

constexpr int kWordColumns = kScaleTileColumns * kNvfp4Block;
constexpr int kWordsPerHead = kHeadWidth / kWordColumns;
constexpr int kHeadsAtOnce = 8;  // Their loads are in flight together.

__device__ uint32_t rescale(uint32_t word, float ratio) {
  const auto scale = [&](int i) { return e4m3_to_float(word >> 8 * i) * ratio; };
  return pack_e4m3(scale(0), scale(1), scale(2), scale(3));
}

__global__ __launch_bounds__(kScaleTileRows) void join_head_scales_kernel(
    const __grid_constant__ Nvfp4Result result) {
  const Matrix& matrix = result.matrix;
  const int row = blockIdx.x * kScaleTileRows + threadIdx.x % 4 * kWarp + threadIdx.x / 4;
  if (row >= matrix.rows) return;
  const int heads = matrix.columns / kHeadWidth;
  const auto head_scale = [&](int head) { return result.head_scales[head * matrix.rows + row]; };
  const auto word = [&](int head, int i) {
    return &block_scale(matrix, row, head * kHeadWidth + i * kWordColumns);
  };

  float largest = 0;
#pragma unroll kHeadsAtOnce
  for (int head = 0; head < heads; ++head) largest = max_or_nan(largest, head_scale(head));
  result.row_scales[row] = largest;

  for (int first = 0; first < heads; first += kHeadsAtOnce) {
    float scales[kHeadsAtOnce];
    uint32_t words[kHeadsAtOnce][kWordsPerHead];
#pragma unroll
    for (int h = 0; h < kHeadsAtOnce; ++h) {
      const int head = min(first + h, heads - 1);
      scales[h] = head_scale(head);
#pragma unroll
      for (int i = 0; i < kWordsPerHead; ++i) words[h][i] = load<uint32_t>(word(head, i));
    }
#pragma unroll
    for (int h = 0; h < kHeadsAtOnce; ++h) {
      if (first + h >= heads) break;
#pragma unroll
      for (int i = 0; i < kWordsPerHead; ++i)
        store(word(first + h, i), rescale(words[h][i], scales[h] / largest));
    }
  }
}

}  // namespace

void join_head_scales(const Nvfp4Result& result, Stream stream) {
  const int blocks = ceil_div(result.matrix.rows, kScaleTileRows);
  launch_kernel(join_head_scales_kernel, blocks, kScaleTileRows, 0, stream, result);
}

}  // namespace thor_trt
