// Small kernels that each break one rule, and the conversions.
// Sizes: the step, numbered as in test_probes.py, and a count. Buffers: the result, then the input.
#include <cuda_fp4.h>
#include <cutlass/numeric_conversion.h>

#include <cutlass/arch/barrier.h>
#include <cute/arch/tmem_allocator_sm100.hpp>

#include "launch.h"

namespace {

using cutlass::arch::ClusterBarrier;

enum Step {
  kConvert,
  kNoFault,
  kLongQueue,
  kNoMma,
  kMatrixBit,
  kInstructionBit,
  kOutsideSharedMemory,
  kUnallocated,
  kOtherLanes,
  kNoWait,
  kOverwriteOperand,
  kNoCommit,
  kNoDealloc,
  kShortBarrier,
  kTooManyRegisters,
};

// Eight values become codes by CUTLASS, codes by CUDA's header, and then eight halves again.
__global__ void convert(uint32_t* results, const cutlass::Array<float, 8>* inputs) {
  const cutlass::Array<float, 8> values = inputs[blockIdx.x];
  uint32_t* result = results + blockIdx.x * 6;
  const auto codes = cutlass::NumericArrayConverter<cutlass::float_e2m1_t, float, 8>{}(values);
  memcpy(result, &codes, sizeof *result);
  result[1] = 0;
  for (int i = 0; i < 4; ++i) {
    const auto pair =
        __nv_cvt_float2_to_fp4x2({values[2 * i], values[2 * i + 1]}, __NV_E2M1, cudaRoundNearest);
    const __half2_raw halves = __nv_cvt_fp4x2_to_halfraw2(pair, __NV_E2M1);
    result[1] |= uint32_t{pair} << 8 * i;
    result[2 + i] = halves.x | halves.y << 16;
  }
}

// Multiplies 128x16 ones by 8x16 ones, and returns the first column.
__global__ void multiply(uint32_t* result, Step step) {
  constexpr int kColumns = 32, kRows = 128;
  __shared__ alignas(128) uint16_t ones[kRows * 16];
  __shared__ uint64_t done[1];
  __shared__ uint32_t address;
  const uint32_t thread = threadIdx.x, warp = thread / 32;
  cute::TMEM::Allocator1Sm allocator;
  for (int i = thread; i < kRows * 16; i += blockDim.x) ones[i] = 0x3f80;
  if (thread == 0) ClusterBarrier::init(done, 1);
  if (warp == 0) allocator.allocate(kColumns, &address);
  cutlass::arch::fence_view_async_shared();
  __syncthreads();

  if (thread == 0) {
    uint64_t matrix = __cvta_generic_to_shared(ones) / 16 | 8 << 16 | 16ull << 32 | 1ull << 46;
    uint32_t instruction = 1 << 4 | 1 << 7 | 1 << 10 | 1 << 17 | kRows / 16 << 24;
    if (step == kMatrixBit) matrix |= 1ull << 55;
    if (step == kOutsideSharedMemory) matrix |= 1ull << 40;
    if (step == kInstructionBit) instruction |= 1 << 6;
    const int repeats = step == kLongQueue ? 1000 : step != kNoMma;
    for (int i = 0; i < repeats; ++i) {
      asm volatile(
          "{.reg .pred p; setp.ne.b32 p, %3, 0;"
          " tcgen05.mma.cta_group::1.kind::f16 [%0], %1, %1, %2, p;}" ::"r"(address),
          "l"(matrix), "r"(instruction), "r"(i)
          : "memory");
    }
    if (step == kOverwriteOperand) ones[0] = 1;
    if (step != kNoCommit) {
      asm volatile("tcgen05.commit.cta_group::1.mbarrier::arrive::one.b64 [%0];" ::"l"(done)
                   : "memory");
    }
  }
  if (step != kLongQueue) __syncthreads();

  if (step != kNoWait) ClusterBarrier::wait(done, 0);
  asm volatile("tcgen05.fence::after_thread_sync;");
  const uint32_t lane = step == kOtherLanes ? 0 : warp * 32;
  const uint32_t source = (step == kUnallocated ? 0 : address) + (lane << 16);
  asm volatile("tcgen05.ld.sync.aligned.32x32b.x1.b32 {%0}, [%1]; tcgen05.wait::ld.sync.aligned;"
               : "=r"(result[thread])
               : "r"(source));
  cutlass::arch::NamedBarrier::sync(step == kShortBarrier ? kRows + 32 : kRows, 1u);
  if (warp == 0 && step != kNoDealloc) allocator.free(address, kColumns);
}

// It starts with 168 registers a thread. The new counts add up to 8 more than the 504 there are.
__global__ void __launch_bounds__(384, 1) claim_registers() {
  if (threadIdx.x < 128) {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 48;");
  } else {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 232;");
  }
}

}  // namespace

bool launch(const int* sizes, void* const* buffers) {
  auto* result = static_cast<uint32_t*>(buffers[0]);
  const Step step = static_cast<Step>(sizes[0]);
  if (step == kConvert) {
    convert<<<sizes[1], 1>>>(result, static_cast<cutlass::Array<float, 8>*>(buffers[1]));
  } else if (step == kTooManyRegisters) {
    claim_registers<<<1, 384>>>();
  } else {
    multiply<<<sizes[1], 128>>>(result, step);
  }
  return true;
}
