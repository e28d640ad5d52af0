// Does one item of an operation.
#pragma once

#include "operation.cuh"

namespace emulator {

constexpr uint32_t kItemRows = 4, kItemColumns = 8;

__device__ inline uint32_t items_per_block(const Operation& operation) {
  if (operation.type == Operation::kCopy) return kLanes;
  return operation.mma().rows() / kItemRows * (operation.mma().n() / kItemColumns);
}

// The bits of element k, with its neighbours' above them.
template <int kBits>
__device__ inline uint32_t shared_element(const uint8_t* shared, uint32_t address, uint32_t k) {
  if (kBits == 16) return *reinterpret_cast<const uint16_t*>(shared + address);
  return shared[address] >> (k * kBits % 8);
}

__device__ inline float scale_in(uint32_t word, uint32_t k) {
  const uint32_t code = field(word, k / kScaledDepth * 8, 8);
  return code < 128 ? widen(code, Format::kE4m3) : NAN;  // A scale has no sign bit.
}

// Neighbouring threads take neighbouring rows, which are neighbours in Storage.
template <Kind kKind>
static __device__ __noinline__ void multiply(const Operation& shared_operation, uint32_t rank,
                                             uint32_t item) {
  constexpr bool kScaled = kKind == Kind::kNvfp4;
  constexpr int kBits = kScaled ? 4 : kKind == Kind::kF16 ? 16 : 8;
  const Operation operation = shared_operation;
  const Mma mma{operation.instruction, kKind, operation.blocks};
  const SharedMatrix a = operation.matrix(0), b = operation.matrix(1);
  const uint32_t row_step = mma.rows() / kItemRows, b_rows = operation.shared_rows(1);
  const uint32_t row = item % row_step, column = item / row_step * kItemColumns;
  const uint8_t* a_shared = shared_pointer<uint8_t>(rank, 0);
  const uint8_t* b_shared =
      shared_pointer<uint8_t>(operation.first_rank(rank) + column / b_rows, 0);
  Storage& storage = *block(rank).storage;

  Cell cells[kItemRows];
  uint32_t a_rows[kItemRows], b_starts[kItemColumns];
  for (uint32_t i = 0; i < kItemRows; ++i) {
    cells[i] = mma.accumulator(row + i * row_step, column);
    a_rows[i] = a.along_rows(row + i * row_step);
  }
  for (uint32_t j = 0; j < kItemColumns; ++j) b_starts[j] = b.along_rows(column % b_rows + j);

  constexpr uint32_t kDepth = kDepthBytes * 8 / kBits, kRun = kScaled ? kScaledDepth : kDepth;
#pragma unroll 1
  for (uint32_t start = 0; start < kDepth; start += kRun) {
    float sums[kItemRows][kItemColumns] = {};
#pragma unroll 1
    for (uint32_t k = start; k < start + kRun; ++k) {
      uint32_t a_codes[kItemRows], b_codes[kItemColumns];
      for (uint32_t j = 0; j < kItemColumns; ++j)
        b_codes[j] = shared_element<kBits>(b_shared, b.swizzle(b_starts[j] + b.along_depth(k)), k);
      for (uint32_t i = 0; i < kItemRows; ++i) {
        a_codes[i] =
            operation.a_in_tensor_memory
                ? storage.load(cell_at(operation.a) + Cell{cells[i].lane, k * kBits / 32}) >>
                      (k * kBits % 32)
                : shared_element<kBits>(a_shared, a.swizzle(a_rows[i] + a.along_depth(k)), k);
      }
      float a_values[kItemRows];
      for (uint32_t i = 0; i < kItemRows; ++i) a_values[i] = widen(a_codes[i], mma.format(0));
#pragma unroll
      for (uint32_t j = 0; j < kItemColumns; ++j) {
        const float b_value = widen(b_codes[j], mma.format(1));
        for (uint32_t i = 0; i < kItemRows; ++i) sums[i][j] += a_values[i] * b_value;
      }
    }
#pragma unroll
    for (uint32_t i = 0; i < kItemRows; ++i) {
      const auto scale = [&](uint32_t address, uint32_t index) {
        if (!kScaled) return 1.0f;
        return scale_in(storage.load(cell_at(address) + scale_cell(index, cells[i].lane)), start);
      };
      const float a_scale =
          (mma.negated() ? -1 : 1) * scale(operation.a_scales, row + i * row_step);
      const Cell first = cell_at(operation.destination) + cells[i];
      uint32_t words[kItemColumns];
      for (uint32_t j = 0; j < kItemColumns; ++j) {
        const float sum = sums[i][j] * (a_scale * scale(operation.b_scales, column + j));
        const uint32_t old = operation.accumulate || start ? storage.load(first + Cell{0, j}) : 0;
        // One instruction's sum of bytes is under 2^24, so FP32 has held it exactly.
        words[j] = kKind == Kind::kI8 ? old + static_cast<int32_t>(sum)
                                      : __float_as_uint(sum + as_float(old));
      }
      for (uint32_t j = 0; j < kItemColumns; ++j) storage.store(first + Cell{0, j}, words[j]);
    }
  }
}

__device__ inline void copy(const Operation& operation, uint32_t rank, uint32_t lane) {
  for (uint32_t byte = 0; byte < kCopyBytes; byte += 4) {
    const uint32_t source = operation.matrix(0).address(lane % kCopyRows, byte);
    block(rank).storage->store(cell_at(operation.destination) + Cell{lane, byte / 4},
                               *shared_pointer<uint32_t>(rank, source));
  }
}

__device__ inline void arrive(const Operation& commit) {
  for (uint32_t rank = 0; commit.targets >> rank; ++rank) {
    if (!field(commit.targets, rank, 1)) continue;
    asm volatile("mbarrier.arrive.release.cluster.shared::cluster.b64 _, [%0];" ::"r"(
                     address_in(rank, commit.destination))
                 : "memory");
  }
}

__device__ inline void execute(const Operation& operation, uint32_t issuer, uint32_t item) {
  if (operation.type == Operation::kCommit) return arrive(operation);
  require(item || fingerprint(operation, issuer) == operation.fingerprint, operation.site,
          "missing wait: an operand in shared memory changed between issue and completion");
  const uint32_t rank = operation.first_rank(issuer) + item / items_per_block(operation);
  item %= items_per_block(operation);
  if (operation.type == Operation::kCopy) return copy(operation, rank, item);
  if (operation.kind == Kind::kF16) return multiply<Kind::kF16>(operation, rank, item);
  if (operation.kind == Kind::kF8f6f4) return multiply<Kind::kF8f6f4>(operation, rank, item);
  if (operation.kind == Kind::kI8) return multiply<Kind::kI8>(operation, rank, item);
  multiply<Kind::kNvfp4>(operation, rank, item);
}

}  // namespace emulator
