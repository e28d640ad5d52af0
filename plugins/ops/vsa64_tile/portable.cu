// A block gathers 16 slots of one head of one operand: 256 bytes from each token, all in flight at
// once, into 4 KiB of output in a row. Neighbouring blocks take neighbouring heads of those tokens.
// Loads carry no hint to stay in L2: that would crowd out the next GEMM's weights.
#include "device/base/launch.cuh"
#include "device/packing/head_rows.cuh"
#include "ops/vsa64_tile/vsa64_tile.h"

namespace thor_trt::vsa64_tile {
namespace {

constexpr int kThreads = 128;
constexpr int kAcross = kHeadWidth / 8, kDown = kThreads / kAcross, kRows = kBlockSlots / kDown;

template <bool kVectors>
__global__ __launch_bounds__(kThreads) void vsa64_tile_kernel(const __grid_constant__ Args args) {
  __shared__ int tokens[kBlockSlots];
  const int first_slot = blockIdx.y * kBlockSlots,
            slots = min(kBlockSlots, args.slots - first_slot);
  if (const int slot = first_slot + threadIdx.x; threadIdx.x < kBlockSlots) {
    tokens[threadIdx.x] = slot >= args.slots  ? -1
                          : args.source_index ? args.source_index[slot]
                                              : args.grid.token(args.grid.tile(slot / kTileTokens),
                                                                slot % kTileTokens);
  }
  __syncthreads();

  const int operand = blockIdx.x / args.layout.heads, head = blockIdx.x % args.layout.heads;
  const int row = threadIdx.x / kAcross, channel = threadIdx.x % kAcross * 8;
  const Bf16Heads<kVectors> source{args.sources[operand]};
  EightChannels chunks[kRows];
#pragma unroll
  for (int i = 0; i < kRows; ++i)
    chunks[i] = source(blockIdx.z, head, tokens[row + i * kDown], channel);

  const int64_t slot =
      int64_t{blockIdx.z * args.layout.heads + head} * args.slots + first_slot + row;
  uint8_t* target = args.targets[operand] + 2 * (slot * kHeadWidth + channel);
#pragma unroll
  for (int i = 0; i < kRows; ++i) {
    if (row + i * kDown < slots) store(target + 2 * i * kDown * kHeadWidth, chunks[i]);
  }
}

}  // namespace

void launch_portable(const Args& args, Stream stream) {
  bool vectors = true;
  for (int i = 0; i < args.operands; ++i) vectors &= args.sources[i].has_vectors();
  const dim3 grid(args.operands * args.layout.heads, ceil_div(args.slots, kBlockSlots),
                  args.layout.batch);
  launch_kernel(vectors ? vsa64_tile_kernel<true> : vsa64_tile_kernel<false>, grid, kThreads, 0,
                stream, args);
}

}  // namespace thor_trt::vsa64_tile
