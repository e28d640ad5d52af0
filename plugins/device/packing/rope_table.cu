// Cosines and sines of Wan's 3D RoPE. Angles are 64-bit fractions of a turn, which wrap exactly and
// need no FP64 on the GPU.
#include <cmath>

#include "device/attention/attention.h"
#include "device/base/launch.cuh"

namespace thor_trt {
namespace {

constexpr int kPairs = kHeadWidth / 2;
constexpr int kAxisPairs[] = {22, 21, 21};  // Frame, row, column.
constexpr int kFirstRowPair = kAxisPairs[0], kFirstColumnPair = kAxisPairs[0] + kAxisPairs[1];
constexpr int kThreads = 256, kTokensPerBlock = 64;

struct Frequencies {
  uint64_t turns[kPairs];
};

__global__ void rope_table_kernel(const RopeTable table,
                                  const __grid_constant__ Frequencies frequencies) {
  const int pair = threadIdx.x % kPairs;
  const uint64_t turns = frequencies.turns[pair];
  const int frame_tokens = table.grid.height * table.grid.width;
  const int stride = pair < kFirstRowPair      ? frame_tokens
                     : pair < kFirstColumnPair ? table.grid.width
                                               : 1;
  const int size = pair < kFirstRowPair      ? table.grid.frames
                   : pair < kFirstColumnPair ? table.grid.height
                                             : table.grid.width;
  const int first = blockIdx.x * kTokensPerBlock;
  const int end = min(first + kTokensPerBlock, table.grid.tokens());
  for (int token = first + threadIdx.x / kPairs; token < end; token += kThreads / kPairs) {
    const auto angle = static_cast<int32_t>(token / stride % size * turns >> 32);
    float2 rotation;
    sincospif(angle * 0x1p-31f, &rotation.y, &rotation.x);
    reinterpret_cast<float2*>(table.data)[token * kPairs + pair] = rotation;
  }
}

}  // namespace

void fill_rope_table(const RopeTable& table, Stream stream) {
  Frequencies frequencies;
  uint64_t* next = frequencies.turns;
  for (int pairs : kAxisPairs) {
    for (int i = 0; i < pairs; ++i) {
      const double turns = std::pow(double{table.theta}, -double(i) / pairs) / (2 * M_PI);
      *next++ = static_cast<uint64_t>(std::ldexp(turns - std::floor(turns), 64));
    }
  }
  const int blocks = ceil_div(table.grid.tokens(), kTokensPerBlock);
  launch_kernel(rope_table_kernel, blocks, kThreads, 0, stream, table, frequencies);
}

}  // namespace thor_trt
