// 16x16 tiles of 16-bit numbers, spread over a warp as mma.sync wants them.
//
// Lane 4r + c holds columns 2c and 2c + 1 of row r of each 8x8 quarter. The quarters are in the
// order top left, bottom left, top right, bottom right, both as words and as pairs of FP32 sums.
#pragma once

#include "device/base/launch.cuh"
#include "device/base/mma.cuh"
#include "device/base/numbers.cuh"

namespace thor_trt {

constexpr int kTileEdge = 16;
using Fragment = Words<4>;
using TileSums = Floats<8>;

// A tile as the right side of `add_product`. Its middle quarters are swapped, since an instruction
// takes each half from neighbouring registers.
struct RightFragment {
  Words<4> words;
};

__device__ inline RightFragment as_right(const Fragment& tile) {
  return {{tile[0], tile[2], tile[1], tile[3]}};
}

__device__ inline int lane_index() { return threadIdx.x % kWarp; }

// Where this lane's sum `i` lies in its tile.
__device__ inline int sum_row(int i) { return lane_index() / 4 + i / 2 % 2 * 8; }
__device__ inline int sum_column(int i) { return lane_index() % 4 * 2 + i % 2 + i / 4 * 8; }

// `corner` is in shared memory, whose rows are `row_bytes` apart.
__device__ inline Fragment load_tile(const uint8_t* corner, int row_bytes) {
  return load_matrices(corner + lane_index() % 16 * row_bytes + lane_index() / 16 * kChunkBytes);
}

__device__ inline RightFragment load_right(const uint8_t* corner, int row_bytes) {
  const int lane = lane_index(), row = lane % 8 + lane / 16 * 8;
  return {load_matrices(corner + row * row_bytes + lane / 8 % 2 * kChunkBytes)};
}

__device__ inline RightFragment load_right_transposed(const uint8_t* corner, int row_bytes) {
  const uint8_t* row = corner + lane_index() % 16 * row_bytes + lane_index() / 16 * kChunkBytes;
  Words<4> words;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
               : "r"(shared_address(row))
               : "memory");
  return {words};
}

// sums += a @ transpose(b), in BF16 or else FP16.
template <bool kBf16 = false>
__device__ void add_product(TileSums& sums, const Fragment& a, const RightFragment& b) {
  mma_16x8x16<kBf16>(&sums[0], a, b.words[0], b.words[1]);
  mma_16x8x16<kBf16>(&sums[4], a, b.words[2], b.words[3]);
}

// Eight values as FP16, saturating.
__device__ inline Words<4> narrow_to_half(const Floats<8>& values) {
  Words<4> words;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    asm("cvt.rn.satfinite.f16x2.f32 %0, %1, %2;"
        : "=r"(words[i])
        : "f"(values[2 * i + 1]), "f"(values[2 * i]));
  }
  return words;
}

// Over each run of `kLanes` lanes.
template <int kLanes>
__device__ float sum_over_lanes(float value) {
#pragma unroll
  for (int step = 1; step < kLanes; step *= 2) value += __shfl_xor_sync(kAllLanes, value, step);
  return value;
}

constexpr float kLog2OfE = 1.44269504089f;

__device__ inline float logistic(float x) { return __fdividef(1, 1 + fast_exp2(-kLog2OfE * x)); }

__device__ inline float bf16_to_float(uint16_t bits) { return __uint_as_float(bits << 16); }

}  // namespace thor_trt
