// For each run of tokens, one block streams Q, one K, and one copies the other columns.
#include "device/packing/norm_rope.cuh"
#include "ops/qk_norm_rope/qk_norm_rope.h"

namespace thor_trt::qk_norm_rope {
namespace {

constexpr int kTokens = 16;  // Per block.
constexpr int kRoles = 3;

__device__ void copy_other_columns(const Args& args, int64_t first_byte, int count) {
  const uint32_t width = args.layout.heads * kHeadWidth;
  for (int column = threadIdx.x * 8; 2 * column < args.x.row_bytes; column += blockDim.x * 8) {
    const auto inside = [&](int offset) { return static_cast<uint32_t>(column - offset) < width; };
    if (inside(args.offsets[0]) || inside(args.offsets[1])) continue;
    const auto at = [&](int i) { return first_byte + i * args.x.row_bytes + 2 * column; };
    uint4 chunks[kTokens];
#pragma unroll
    for (int i = 0; i < kTokens; ++i) chunks[i] = load<uint4>(args.x.data + at(min(i, count - 1)));
#pragma unroll
    for (int i = 0; i < kTokens; ++i) {
      if (i < count) store(args.y + at(i), chunks[i]);
    }
  }
}

__global__ __maxnreg__(96) void qk_norm_rope_kernel(const __grid_constant__ Args args) {
  const int role = blockIdx.x, first = blockIdx.y * kTokens,
            count = min(kTokens, args.x.tokens - first);
  const int64_t first_byte = blockIdx.z * args.x.batch_bytes + first * args.x.row_bytes;
  if (role == kRoles - 1) return copy_other_columns(args, first_byte, count);

  HeadRows source = args.x;
  source.data += 2 * args.offsets[role];
  uint8_t* target = args.y + first_byte + 2 * (args.offsets[role] + NormRope::channel());
  const NormRope rows(args.layout.heads, args.gains[role], args.epsilon, args.rope);
  rows.stream(
      source, blockIdx.z, count, [&](int i) { return first + i; },
      [&](int i, const NormRope::Values& y) {
        if (rows.active())
          store(target + i * source.row_bytes, pack_bf16<NormRope::kChannels>(y.items));
      });
}

}  // namespace

void launch_portable(const Args& args, Stream stream) {
  const dim3 grid(kRoles, ceil_div(args.x.tokens, kTokens), args.layout.batch);
  launch_kernel(qk_norm_rope_kernel, grid, NormRope::threads(args.layout.heads),
                NormRope::shared_bytes(args.layout.heads), stream, args);
}

}  // namespace thor_trt::qk_norm_rope
