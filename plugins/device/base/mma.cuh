// Warp-wide matrix instructions that every GPU from sm_80 on has.
#pragma once

#include "device/base/memory.cuh"

namespace thor_trt {

// Four 8x8 matrices of 16 bits. Lanes 8i to 8i + 7 give the rows of matrix i.
__device__ inline Words<4> load_matrices(const void* row) {
  Words<4> words;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
               : "r"(shared_address(row))
               : "memory");
  return words;
}

// sums[0:4] += a (16x16) @ b (16x8), in BF16 or else FP16.
template <bool kBf16>
__device__ void mma_16x8x16(float* sums, const Words<4>& a, uint32_t b_low, uint32_t b_high) {
#define THOR_TRT_MMA(type)                                                   \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type                 \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])           \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b_low), "r"(b_high))
  if constexpr (kBf16) {
    THOR_TRT_MMA("bf16");
  } else {
    THOR_TRT_MMA("f16");
  }
#undef THOR_TRT_MMA
}

// sums[0:4] += a (16x32) @ b (32x8), in INT8. The operands' bytes lie as above.
__device__ inline void mma_16x8x32(uint32_t* sums, const Words<4>& a, uint32_t b_low,
                                   uint32_t b_high) {
  asm("mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32"
      " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+r"(sums[0]), "+r"(sums[1]), "+r"(sums[2]), "+r"(sums[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b_low), "r"(b_high));
}

}  // namespace thor_trt
