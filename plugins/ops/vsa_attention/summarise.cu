// Each tile's mean and V's largest magnitude, and from those each head's typical key and V's scale.
#include "device/attention/attention_tiles.cuh"
#include "device/base/rows.cuh"
#include "device/packing/head_rows.cuh"
#include "ops/vsa_attention/vsa_attention.h"

namespace thor_trt::vsa_attention {
namespace {

constexpr int kAcross = kHeadWidth / 8;
constexpr int kTileThreads = 128, kHeadThreads = 512;

__device__ void add(Floats<8>& sums, const EightChannels& chunk) {
  const Floats<8> values = unpack_bf16(chunk);
#pragma unroll
  for (int c = 0; c < 8; ++c) sums[c] += values[c];
}

// Each row of threads has sums for all channels. Thread c gets channel c's total.
template <int kThreads>
__device__ float channel_total(const Floats<8>& sums) {
  __shared__ Floats<8> partials[kThreads / kAcross][kAcross];
  partials[threadIdx.x / kAcross][threadIdx.x % kAcross] = sums;
  __syncthreads();
  const int channel = threadIdx.x % kHeadWidth;
  float total = 0;
#pragma unroll
  for (int row = 0; row < kThreads / kAcross; ++row)
    total += partials[row][channel / 8][channel % 8];
  return total;
}

__global__ __launch_bounds__(kTileThreads) void summarise_tiles_kernel(
    const __grid_constant__ Summary summary) {
  __shared__ alignas(float) uint8_t partials[BlockReducer::kBytes];
  const int operand = blockIdx.z;
  const int64_t tile = int64_t{blockIdx.y} * gridDim.x + blockIdx.x;
  const int size = summary.grid.tile(blockIdx.x).size();
  const uint8_t* source = summary.tiled[operand] + tile * Tiles<Format::kBf16>::kBytes;
  EightChannels chunks[kTileTokens * kAcross / kTileThreads] = {};
#pragma unroll
  for (int i = 0; i < kTileTokens * kAcross / kTileThreads; ++i) {
    const int chunk = threadIdx.x + i * kTileThreads;
    if (chunk / kAcross < size) chunks[i] = load<EightChannels>(source + chunk * kChunkBytes);
  }
  Floats<8> sums{};
#pragma unroll
  for (int i = 0; i < kTileTokens * kAcross / kTileThreads; ++i) add(sums, chunks[i]);
  store(summary.means[operand] + 2 * (tile * kHeadWidth + threadIdx.x),
        __float2bfloat16(channel_total<kTileThreads>(sums) / size));
  if (operand != kValue || !summary.largest_values) return;
  const float largest = BlockReducer(partials).max(largest_magnitude(chunks));
  if (threadIdx.x == 0) summary.largest_values[tile] = largest;
}

__global__ __launch_bounds__(kHeadThreads) void summarise_heads_kernel(
    const __grid_constant__ Summary summary) {
  __shared__ alignas(float) uint8_t partials[BlockReducer::kBytes];
  const int tiles = summary.grid.tiles();
  const int64_t first = int64_t{blockIdx.x} * tiles;
  float largest = 0;
  for (int tile = threadIdx.x; tile < tiles; tile += kHeadThreads) {
    largest = max_or_nan(largest, summary.largest_values[first + tile]);
  }
  largest = BlockReducer(partials).max(largest);
  if (threadIdx.x == 0) summary.value_scales[blockIdx.x] = value_scale_for(largest);

  Floats<8> sums{};
  for (int chunk = threadIdx.x; chunk < tiles * kAcross; chunk += kHeadThreads) {
    add(sums, load<EightChannels>(summary.means[kKey] + (first * kAcross + chunk) * kChunkBytes));
  }
  const float typical = channel_total<kHeadThreads>(sums) / tiles;
  if (threadIdx.x < kHeadWidth)
    summary.typical_key[blockIdx.x * kHeadWidth + threadIdx.x] = typical;
}

}  // namespace

void summarise(const Summary& summary, Stream stream) {
  const int heads = summary.layout.batch * summary.layout.heads;
  launch_kernel(summarise_tiles_kernel, dim3(summary.grid.tiles(), heads, kOperands), kTileThreads,
                0, stream, summary);
  if (summary.layout.format == Format::kE4m3) {
    launch_kernel(summarise_heads_kernel, heads, kHeadThreads, 0, stream, summary);
  }
}

}  // namespace thor_trt::vsa_attention
