// out = epilogue(rms_norm(x) @ weight.T) in one launch for each eight rows.
//
// Persistent blocks each normalise x for themselves, then take strips of 16 weight rows, whose
// depth their warps split. A block starts while the previous kernel ends, and its loads run on from
// one strip to the next, so that memory is never idle.
#include <algorithm>

#include "device/gemv/few_rows.cuh"

namespace thor_trt {
namespace {

constexpr int kFewestWarps = kGemvRows * kStripRows / kWarp;

__device__ void write(const Gemv& args, int64_t index, float y) {
  if (args.out_scale) {
    static_cast<uint8_t*>(args.out)[index] = pack_e4m3(y * reciprocal(*args.out_scale), 0, 0, 0);
  } else if (args.out_is_float) {
    static_cast<float*>(args.out)[index] = y;
  } else {
    static_cast<__nv_bfloat16*>(args.out)[index] = __float2bfloat16(y);
  }
}

// With fewer registers it would spill, and a spill's reload waits behind the loads from memory.
template <int kStrips, bool kQuantised = false>
__global__ __launch_bounds__(kMostGemvWarps* kWarp,
                             1) void gemv_kernel(const __grid_constant__ Gemv args, int first_token,
                                                 int tokens) {
  __shared__ WarpSums<kStrips, kMostGemvWarps> warp_sums[2];
  const Matrix &weight = args.projection.weight, &multiplier = args.multiplier.weight;
  const int warp = threadIdx.x / kWarp, warps = blockDim.x / kWarp,
            strips = strip_count(weight.rows);
  if (warp < kStrips) prefetch_strip(warp ? multiplier : weight, strip_start(blockIdx.x));
  if (args.norm.weight && blockIdx.x == 0 && threadIdx.x == 0) {
    prefetch_to_l2(args.norm.weight, sizeof(float) * weight.columns);
  }
  StagedRows x(dynamic_shared(), tokens, weight.columns, args.norm);
  StripReader<kStrips> reader(warp, warps);
  const auto aim_at = [&](int strip) {
    return [&, strip](auto& targets) {
      if (strip >= strips) return false;
      targets[0] = Strip(weight, strip_start(strip));
      if constexpr (kStrips == 2) targets[1] = Strip(multiplier, strip_start(strip));
      return true;
    };
  };

  wait_for_previous_kernel();
  if constexpr (kQuantised) {
    x.widen(args.x.data + first_token * weight.columns);
  } else {
    x.start_copy(args.x.data + first_token * 2 * weight.columns);
  }
  reader.open(aim_at(blockIdx.x));
  x.finish();
#pragma unroll 1
  for (int i = blockIdx.x; args.normalised && i < tokens; i += gridDim.x)
    x.store_row(i, args.normalised + (first_token + i) * 2 * weight.columns);

  const uint8_t* token_row = x.row(min(static_cast<int>(threadIdx.x % kWarp / 4), tokens - 1));
  const int token = first_token + threadIdx.x / kStripRows;
  for (int strip = blockIdx.x, turn = 0; strip < strips; strip += gridDim.x, turn ^= 1) {
    const int column = strip_start(strip) + strip_row(threadIdx.x % kStripRows);
    const bool writes = token < first_token + tokens && column < weight.rows;
    const int64_t index = token * weight.rows + column;
    RowScale scales[kStrips];
    uint16_t residual = 0;
    if (writes) {
      scales[0] = RowScale(args.projection, column);
      if constexpr (kStrips == 2) scales[1] = RowScale(args.multiplier, column);
      if constexpr (kQuantised) scales[0].unit *= args.factor * args.row_scales[token];
      if (args.residual) residual = load<uint16_t>(args.residual + 2 * index);
    }

    float sums[1][kStrips][4] = {};
    reader.multiply(weight.format, token_row, sums, aim_at(strip + gridDim.x));
    warp_sums[turn].put(sums);
    __syncthreads();
    if (!writes) continue;

    const auto total = [&](int i) {
      return scales[i](warp_sums[turn].total(i, threadIdx.x, 0, warps));
    };
    float y = activate(args.activation, total(0));
    if constexpr (kStrips == 2) y *= total(1);
    if (args.gate.table) {
      y *= load_modulation<1>(args.gate, token / static_cast<int>(args.gate.rows_per_group),
                              column)[0];
    }
    write(args, index, y + __bfloat162float(__ushort_as_bfloat16(residual)));
  }
}

}  // namespace

void gemv(const Gemv& args, const Gpu& gpu, Stream stream) {
  const Matrix& weight = args.projection.weight;
  const bool gated = args.multiplier.weight.rows > 0;
  const auto kernel = gated                            ? gemv_kernel<2>
                      : args.x.format == Format::kE4m3 ? gemv_kernel<1, true>
                                                       : gemv_kernel<1>;
  const int batches = ceil_div(weight.row_bytes(),
                               gated ? StripReader<2>::kBatchBytes : StripReader<1>::kBatchBytes);
  // A warp's instructions set a strip's time. Two blocks on an SM hide each other's barriers.
  const bool spare = strip_count(weight.rows) <= gpu.multiprocessors;
  const int threads = std::clamp(batches, kFewestWarps, kMostGemvWarps / (spare ? 1 : 2)) * kWarp;
  const int rows = args.x.rows, pitch = StagedRows::pitch(weight.columns);
  const int per_pass = std::min({rows, kGemvRows, shared_memory_left(kernel) / pitch});
  const int blocks =
      std::min(strip_count(weight.rows), resident_blocks(kernel, threads, per_pass * pitch, gpu));
  for (int first = 0; first < rows; first += per_pass) {
    launch_early(kernel, blocks, threads, per_pass * pitch, gpu, stream, args, first,
                 std::min(per_pass, rows - first));
  }
}

}  // namespace thor_trt
