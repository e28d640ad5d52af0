// tcgen05.mma, cp and commit: all that can be checked when they are issued.
#pragma once

#include "tensor_memory.cuh"

namespace emulator {

__device__ inline bool in_shared_memory(uint32_t offset) {
  uint32_t bytes;
  asm("mov.u32 %0, %%total_smem_size;" : "=r"(bytes));
  return offset >= kReservedBytes && offset < kReservedBytes + bytes;
}

__device__ inline bool has_ended(uint32_t rank) {
  return *static_cast<volatile uint32_t*>(&block(rank).threads_left) ==
         blockDim.x * blockDim.y * blockDim.z;
}

__device__ inline void check_shared_operand(const Operation& operation, int operand) {
  const uint32_t rows = operation.shared_rows(operand);
  if (!rows) return;
  const SharedMatrix matrix = operation.matrix(operand);
  require(!matrix.fault(), operation.site, matrix.fault(), matrix.descriptor);
  require(in_shared_memory(matrix.address(0, 0)) &&
              in_shared_memory(matrix.address(rows - 1, operation.depth() - 1)),
          operation.site, "a matrix descriptor reaches outside shared memory", matrix.descriptor);
}

__device__ inline void check_tensor_memory(const Operation& operation, uint32_t rank) {
  const Site site = operation.site;
  require(!has_ended(rank), site, "the pair's other block has ended");
  require_allocated(site, rank, operation.written());
  const Storage& storage = *block(rank).storage;
  for (int operand = 0; operand < 2; ++operand) {
    const Region region = operation.read(operand);
    if (!region.count) continue;
    require_allocated(site, rank, region);
    const uint32_t warps = storage.unawaited_warps(region).y;
    require(!warps, site, "missing wait: these warps stored an operand with no tcgen05.wait::st",
            warps);
  }
  if (!block().strict_waits) return;
  const uint2 warps = storage.unawaited_warps(operation.written());
  require(!warps.x, site, "missing wait: these warps loaded the result with no tcgen05.wait::ld",
          warps.x);
  require(!warps.y, site, "missing wait: these warps stored to the result with no tcgen05.wait::st",
          warps.y);
}

static __device__ __noinline__ void issue(Operation& operation) {
  require_pair(operation.site, operation.blocks);
  check_shared_operand(operation, 0);
  check_shared_operand(operation, 1);
  operation.fingerprint = fingerprint(operation, own_rank());
  for (uint32_t member = 0; member < operation.blocks; ++member)
    check_tensor_memory(operation, operation.first_rank(own_rank()) + member);
  enqueue(operation, items_per_block(operation) * operation.blocks);
}

EMULATOR_ENTRY void emulator_mma(Site site, uint32_t blocks, Kind kind, uint32_t a_in_tensor_memory,
                                 uint32_t d, uint64_t a, uint64_t b, uint32_t instruction,
                                 uint32_t a_scales, uint32_t b_scales, uint32_t disabled_lanes,
                                 uint32_t accumulate) {
  Operation operation{.type = Operation::kMultiply,
                      .destination = d,
                      .blocks = blocks,
                      .kind = kind,
                      .instruction = instruction,
                      .a = a,
                      .b = b,
                      .a_scales = a_scales,
                      .b_scales = b_scales,
                      .accumulate = accumulate != 0,
                      .a_in_tensor_memory = a_in_tensor_memory != 0,
                      .site = site};
  const Mma mma = operation.mma();
  require(!mma.fault(), site, mma.fault(), instruction);
  require(!disabled_lanes, site, "disabled output lanes are not emulated", disabled_lanes);
  const uint32_t lane = cell_at(d).lane;
  require(lane == 0 || (lane == 16 && mma.half_lanes()), site,
          "the accumulator cannot start at this address's lane", d);
  require(!a_in_tensor_memory || (cell_at(a).lane == lane && mma.k_major(0)), site,
          "A in tensor memory must be K-major and start at the accumulator's lane", a);
  require(!cell_at(a_scales).lane && !cell_at(b_scales).lane, site, "scales must start at lane 0");
  issue(operation);
}

EMULATOR_ENTRY void emulator_cp(Site site, uint32_t blocks, uint32_t destination, uint64_t source) {
  require(!cell_at(destination).lane, site, "a copy must start at lane 0", destination);
  Operation operation{.type = Operation::kCopy,
                      .destination = destination,
                      .blocks = blocks,
                      .a = source,
                      .site = site};
  issue(operation);
}

EMULATOR_ENTRY void emulator_commit(Site site, uint32_t barrier, uint32_t multicast,
                                    uint32_t ranks) {
  const uint32_t targets = multicast ? ranks : 1u << (barrier >> kRankShift);
  require(targets && !(targets >> __clusterSizeInBlocks()), site,
          "the commit signals no block, or one outside the cluster", targets);
  require(barrier % 8 == 0 && in_shared_memory(offset_of(barrier)), site,
          "no mbarrier can be at this address", barrier);
  for (uint32_t rank = 0; targets >> rank; ++rank) {
    require(!field(targets, rank, 1) || !has_ended(rank), site,
            "the commit signals a block that has ended", rank);
  }
  Operation operation{.type = Operation::kCommit,
                      .targets = targets,
                      .destination = offset_of(barrier),
                      .blocks = 1,
                      .site = site};
  enqueue(operation, 1);
}

}  // namespace emulator
