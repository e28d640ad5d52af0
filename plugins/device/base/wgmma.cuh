// Hopper's warpgroup MMA on plain arrays, through CuTe's instruction wrappers.
#pragma once

#include <cutlass/arch/reg_reconfig.h>

#include <cute/arch/cluster_sm90.hpp>
#include <cute/arch/mma_sm90_gmma.hpp>
#include <utility>

#include "device/base/matrix.h"
#include "device/base/memory.cuh"

namespace thor_trt::wgmma {

namespace gmma = cute::SM90::GMMA;

constexpr int kRows = 64;
constexpr int kDepthBytes = 32;  // Of each operand row, per instruction.

// A K-major operand in shared memory, whose groups of eight rows are `group_bytes` apart.
template <int kSwizzleBytes>
__device__ uint64_t describe(const void* shared, uint32_t group_bytes = 8 * kSwizzleBytes) {
  static_assert(kSwizzleBytes == 128 || kSwizzleBytes == 64);
  constexpr uint64_t kLayout = kSwizzleBytes == 128 ? 1 : 2;
  const uint32_t start = shared_address(shared) % (1 << 18) / kChunkBytes;
  return kLayout << 62 | uint64_t{group_bytes / kChunkBytes} << 32 | start;
}

// The same with no swizzle: a chunk of all the rows, then the next chunk `chunk_pitch` bytes on.
__device__ inline uint64_t describe_chunks(const void* shared, uint32_t chunk_pitch) {
  const uint32_t start = shared_address(shared) % (1 << 18) / kChunkBytes;
  return uint64_t{8} << 32 | chunk_pitch / kChunkBytes << 16 | start;
}

__device__ inline uint64_t advance(uint64_t descriptor, uint32_t bytes) {
  const uint32_t low = static_cast<uint32_t>(descriptor) + bytes / kChunkBytes;
  return (descriptor & ~uint64_t{0xffffffff}) | low;
}

template <Format kFormat, class Bf16, class E4m3>
using Choose = std::conditional_t<kFormat == Format::kBf16, Bf16, E4m3>;
constexpr auto kK = gmma::Major::K;

template <Format kFormat>
using Shared256 = Choose<kFormat, gmma::MMA_64x256x16_F32BF16BF16_SS<kK, kK>,
                         gmma::MMA_64x256x32_F32E4M3E4M3_SS_TN<>>;
template <Format kFormat>
using Shared128 = Choose<kFormat, gmma::MMA_64x128x16_F32BF16BF16_SS<kK, kK>,
                         gmma::MMA_64x128x32_F32E4M3E4M3_SS_TN<>>;
using SharedInt8x128 = gmma::MMA_64x128x32_S32S8S8_SS_TN;
template <Format kFormat>
using Register128 = Choose<kFormat, gmma::MMA_64x128x16_F32BF16BF16_RS<kK, kK>,
                           gmma::MMA_64x128x32_F32E4M3E4M3_RS_TN<>>;

template <class Mma, class Sum, size_t... kIndex, class... Operands>
__device__ __forceinline__ void spread(Sum* sums, bool add, std::index_sequence<kIndex...>,
                                       Operands... operands) {
  Mma::fma(operands..., sums[kIndex]..., static_cast<gmma::ScaleOut>(add));
}

// sums = (add ? sums : 0) + a @ b.T. The operands are A's descriptor or four words, then B's.
template <class Mma, class Sum, int kCount, class... Operands>
__device__ __forceinline__ void multiply(Sum (&sums)[kCount], bool add, Operands... operands) {
  spread<Mma>(sums, add, std::make_index_sequence<kCount>{}, operands...);
}

// Stops the compiler from moving uses of `registers` across this point.
template <class T, int kCount>
__device__ __forceinline__ void pin(T (&registers)[kCount]) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) cute::warpgroup_fence_operand(registers[i]);
}

}  // namespace thor_trt::wgmma
