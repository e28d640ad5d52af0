// payload = e4m3(x / 2^e), where 2^e is the smallest scale that does not saturate a block of 32.
//
// A block takes 128 tokens of one head of one operand, and a warp 32 tokens by 64 channels. That
// holds whole blocks along either axis, so Q, K and V differ only in which lanes share a maximum.
// All loads are in flight at once, and the scales leave as one 512-byte tile.
#include "device/base/launch.cuh"
#include "device/packing/head_rows.cuh"
#include "ops/mxfp8_pack/mxfp8_pack.h"

namespace thor_trt::mxfp8_pack {
namespace {

constexpr int kThreads = 256;
constexpr int kLanesAcross = 8, kLanesDown = kWarp / kLanesAcross, kRows = kMxBlock / kLanesDown;

// From the bits of a BF16 maximum. 448 is 1.75 * 2^8, so a larger mantissa carries into the
// exponent.
__device__ uint32_t scale_byte(uint32_t largest) {
  constexpr uint32_t kInfinity = 0x7f80;  // A NaN counts as that.
  return max((min(largest, kInfinity) + 0x1f) >> 7, 8u) - 8;
}

__device__ float factor_of(uint32_t scale) { return __uint_as_float((254 - scale) << 23); }

template <int kFirstStep, int kEndStep>
__device__ uint32_t largest_across_lanes(uint32_t pair) {
#pragma unroll
  for (int step = kFirstStep; step < kEndStep; step *= 2) {
    pair = larger_magnitudes(pair, __shfl_xor_sync(kAllLanes, pair, step));
  }
  return pair;
}

template <bool kVectors>
__global__ __launch_bounds__(kThreads) void mxfp8_pack_kernel(const __grid_constant__ Args args) {
  __shared__ alignas(kChunkBytes) uint8_t scales[kMxTileBytes];
  const int lane = threadIdx.x % kWarp, warp = threadIdx.x / kWarp;
  const int operand = blockIdx.x / args.layout.heads, head = blockIdx.x % args.layout.heads;
  const int batch_head = blockIdx.z * args.layout.heads + head;
  const int first = blockIdx.y * kMxTokens + warp / 2 * kMxBlock + lane / kLanesAcross;
  const int channel = (warp % 2 * kLanesAcross + lane % kLanesAcross) * 8;
  const Bf16Heads<kVectors> source{args.sources[operand]};
  const Mxfp8Operand target = args.targets[operand];

  EightChannels rows[kRows];
#pragma unroll
  for (int i = 0; i < kRows; ++i)
    rows[i] = source(blockIdx.z, head, first + i * kLanesDown, channel);
  uint8_t* payload = target.payload + target.payload_offset(batch_head, first, channel);
  const auto write = [&](int i, const Floats<8>& values, float factor) {
    if (first + i * kLanesDown < target.tokens)
      store(payload + i * kLanesDown * kHeadWidth, pack_e4m3<8>(values.items, factor));
  };

  if (operand == kMxValue) {
    Floats<8> factors;
#pragma unroll
    for (int word = 0; word < 4; ++word) {
      uint32_t pair = 0;
#pragma unroll
      for (int i = 0; i < kRows; ++i) pair = larger_magnitudes(pair, rows[i][word]);
      pair = largest_across_lanes<kLanesAcross, kWarp>(pair);
#pragma unroll
      for (int c = 2 * word; c < 2 * word + 2; ++c, pair >>= 16) {
        const uint32_t scale = scale_byte(pair & 0xffff);
        if (lane < kLanesAcross) scales[target.in_tile(channel + c, first)] = scale;
        factors[c] = factor_of(scale);
      }
    }
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      Floats<8> values = unpack_bf16(rows[i]);
#pragma unroll
      for (int c = 0; c < 8; ++c) values[c] *= factors[c];
      write(i, values, 1);
    }
  } else {
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      uint32_t pair = 0;
#pragma unroll
      for (int word = 0; word < 4; ++word) pair = larger_magnitudes(pair, rows[i][word]);
      pair = largest_across_lanes<1, kMxBlock / 8>(pair);
      const uint32_t scale = scale_byte(max(pair & 0xffff, pair >> 16));
      if (channel % kMxBlock == 0) scales[target.in_tile(first + i * kLanesDown, channel)] = scale;
      write(i, unpack_bf16(rows[i]), factor_of(scale));
    }
  }

  __syncthreads();
  if (const int byte = threadIdx.x * kChunkBytes; byte < kMxTileBytes) {
    store(target.scales + target.tile_offset(batch_head, first) + byte, load<uint4>(scales + byte));
  }
}

}  // namespace

void launch_portable(const Args& args, Stream stream) {
  bool vectors = true;
  for (const HeadRows& source : args.sources) vectors &= source.has_vectors();
  // Heads come first, so that neighbouring blocks read neighbouring bytes.
  const dim3 grid(kMxOperands * args.layout.heads, args.targets[0].tokens / kMxTokens,
                  args.layout.batch);
  launch_kernel(vectors ? mxfp8_pack_kernel<true> : mxfp8_pack_kernel<false>, grid, kThreads, 0,
                stream, args);
}

}  // namespace thor_trt::mxfp8_pack
