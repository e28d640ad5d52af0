// Tensor memory 16 rows at a time, in the registers where mma.sync and wgmma would have them. So
// code written for those (softmax.cuh) serves Thor as it is. A whole warp makes each call.
#pragma once

#include "device/base/tcgen05.cuh"

namespace thor_trt::tcgen05 {

constexpr int kFragmentRows = 16;

struct FragmentPlace {
  uint32_t lane, row;  // The first of each.

  __device__ uint32_t in(uint32_t address) const { return address + (lane << 16); }
};

// A warp's share of a product with `kRows` rows. With 64, only the lower half of each quarter of
// the lanes is used.
template <int kRows>
__device__ FragmentPlace fragment_place(uint32_t warp) {
  const uint32_t lane = warp % 4 * kWarp + warp / 4 * kFragmentRows;
  return {lane, kRows == kLanes ? lane : warp * kFragmentRows};
}

template <class Op, size_t... kIndex>
__device__ __forceinline__ void load_words(uint32_t address, uint32_t* words,
                                           std::index_sequence<kIndex...>) {
  Op::copy(address, words[kIndex]...);
}

// Four threads share two rows, so each of a thread's words stands for two columns.
template <class Op, int kCount, size_t... kIndex>
__device__ __forceinline__ void store_words(uint32_t address, const uint32_t (&words)[kCount],
                                            std::index_sequence<kIndex...>) {
#pragma unroll
  for (int i = 0; i < kCount; i += sizeof...(kIndex))
    Op::copy(words[i + kIndex]..., address + 2 * i);
}

constexpr int kWordsAtOnce = 16;

// Sums: entry 4i + 2h + e is row lane / 4 + 8h, column 8i + 2 (lane % 4) + e.
template <class Sum, int kCount>
__device__ __forceinline__ void load_fragment(uint32_t address, Sum (&sums)[kCount]) {
  uint32_t words[kCount];
#pragma unroll
  for (int i = 0; i < kCount; i += kWordsAtOnce) {
    load_words<cute::SM100::TMEM::LOAD::SM100_TMEM_LOAD_16dp256b4x>(
        address + 2 * i, words + i, std::make_index_sequence<kWordsAtOnce>{});
  }
  finish_loads();
#pragma unroll
  for (int i = 0; i < kCount; ++i) sums[i] = bit_cast<Sum>(words[i]);
}

template <int kCount>
__device__ __forceinline__ void start_fragment_store(uint32_t address,
                                                     const float (&sums)[kCount]) {
  uint32_t words[kCount];
#pragma unroll
  for (int i = 0; i < kCount; ++i) words[i] = __float_as_uint(sums[i]);
  store_words<cute::SM100::TMEM::STORE::SM100_TMEM_STORE_16dp256b4x>(
      address, words, std::make_index_sequence<kWordsAtOnce>{});
}

// A left operand: word 2i + h is row lane / 4 + 8h, column 4i + lane % 4.
template <int kCount>
__device__ __forceinline__ void start_operand_store(uint32_t address,
                                                    const uint32_t (&words)[kCount]) {
  store_words<cute::SM100::TMEM::STORE::SM100_TMEM_STORE_16dp128b8x>(
      address, words, std::make_index_sequence<kWordsAtOnce>{});
}

__device__ inline void finish_stores() { cutlass::arch::fence_view_async_tmem_store(); }

}  // namespace thor_trt::tcgen05
