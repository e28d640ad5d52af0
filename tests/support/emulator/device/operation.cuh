// Tensor memory, and the asynchronous operations on it.
#pragma once

#include "block.cuh"

namespace emulator {

// Columns of tensor memory. Bit 0 of `halves` is each warp's lower 16 lanes, and bit 1 the rest.
struct Region {
  uint32_t first, count, halves;

  __device__ static Region at(uint32_t address, uint32_t count, bool half_lanes = false) {
    const Cell cell = cell_at(address);
    return {cell.column, count, !half_lanes ? 3u : cell.lane % kWarpLanes ? 2u : 1u};
  }
  __device__ bool overlaps(Region other) const {
    return (halves & other.halves) && first < other.first + other.count &&
           other.first < first + count;
  }
};

// tcgen05.cp.32x128b.warpx4, which gives each quarter of the lanes the same rows.
constexpr uint32_t kCopyRows = 32, kCopyBytes = 16;

struct alignas(16) Operation {
  enum Type : uint32_t { kMultiply, kCopy, kCommit };

  // Work is shared out in items, which one thread does. A copy has one for each lane.
  uint32_t first_item, end_item;
  Type type;
  uint32_t targets;      // Of a commit: a bit for each rank.
  uint32_t destination;  // In tensor memory; for a commit, its mbarrier's offset.
  uint32_t blocks;
  Kind kind;
  uint32_t instruction;
  uint64_t a, b;  // A copy's source is `a`.
  uint32_t a_scales, b_scales;
  bool accumulate, a_in_tensor_memory;
  uint32_t fingerprint;
  Site site;

  __device__ Mma mma() const { return {instruction, kind, blocks}; }
  __device__ uint32_t first_rank(uint32_t issuer) const { return issuer & ~(blocks - 1); }

  // Operand 0 is A or a copy's source, and 1 is B. One that is not in shared memory has no rows.
  __device__ SharedMatrix matrix(int operand) const {
    if (type == kCopy) return {a, true, 8};
    return {operand ? b : a, mma().k_major(operand), mma().element_bits()};
  }
  __device__ uint32_t shared_rows(int operand) const {
    if (type == kCopy) return operand ? 0 : kCopyRows;
    return operand ? mma().n() / blocks : a_in_tensor_memory ? 0 : mma().rows();
  }
  __device__ uint32_t depth() const { return type == kCopy ? kCopyBytes : mma().depth(); }

  __device__ Region written() const {
    if (type == kCommit) return {};
    if (type == kCopy) return Region::at(destination, kCopyBytes / 4);
    return Region::at(destination, mma().columns(), mma().half_lanes());
  }
  // What an MMA reads besides its accumulator.
  __device__ Region read(int operand) const {
    if (type != kMultiply) return {};
    if (kind == Kind::kNvfp4) {
      const uint32_t rows = operand ? mma().n() : mma().rows();
      return Region::at(operand ? b_scales : a_scales, (rows + kWarpLanes - 1) / kWarpLanes);
    }
    if (operand || !a_in_tensor_memory) return {};
    return Region::at(a, kDepthBytes / 4, mma().half_lanes());
  }
};

constexpr uint32_t kQueueLength = 256;

// The part of a block's state that is in global memory. Other SMs use it, so it bypasses L1.
struct Storage {
  uint32_t cells[kColumns][kLanes];
  // By column, a bit for each warp that has not yet waited for its tcgen05.ld or st.
  struct alignas(16) Unawaited {
    uint32_t warps[2][2];  // [is a store][half of the lanes]
  } unawaited[kColumns];
  Operation queue[kQueueLength];
  uint32_t in_use;

  __device__ uint32_t load(Cell cell) const { return __ldcg(&cells[cell.column][cell.lane]); }
  __device__ void store(Cell cell, uint32_t word) { __stcg(&cells[cell.column][cell.lane], word); }

  __device__ Operation operation(uint32_t index) const {
    uint4 words[sizeof(Operation) / sizeof(uint4)];
    const uint4* source = reinterpret_cast<const uint4*>(&queue[index % kQueueLength]);
    for (uint4& word : words) word = __ldcg(source++);
    Operation result;
    memcpy(&result, words, sizeof result);
    return result;
  }

  // The warps whose loads (x) and stores (y) may still be using the region.
  __device__ uint2 unawaited_warps(Region region) const {
    const uint32_t lower = region.halves & 1 ? ~0u : 0, upper = region.halves & 2 ? ~0u : 0;
    uint2 warps{};
#pragma unroll 8
    for (uint32_t i = 0; i < region.count; ++i) {
      const uint4 words = __ldcg(reinterpret_cast<const uint4*>(&unawaited[region.first + i]));
      warps.x |= (words.x & lower) | (words.y & upper);
      warps.y |= (words.z & lower) | (words.w & upper);
    }
    return warps;
  }
};

// A sample of an operation's shared memory, which must not change between issue and completion.
static __device__ __noinline__ uint32_t fingerprint(const Operation& operation, uint32_t issuer) {
  constexpr uint32_t kSamples = 32;
  uint32_t hash = 0;
  for (uint32_t member = 0; member < operation.blocks; ++member) {
    const auto* shared = shared_pointer<volatile uint8_t>(operation.first_rank(issuer) + member, 0);
    for (int operand = 0; operand < 2; ++operand) {
      const SharedMatrix matrix = operation.matrix(operand);
      const uint32_t rows = operation.shared_rows(operand), depth = operation.depth();
      if (!rows) continue;
#pragma unroll 8
      for (uint32_t i = 0; i < kSamples; ++i)
        hash = hash * 257 + shared[matrix.address(i * rows / kSamples, i * 7 & (depth - 1))];
    }
  }
  return hash;
}

}  // namespace emulator
