// out = activation(x @ gate.T) * (x @ up.T) on mma.sync, in tiles of 64 rows by 128 columns.
//
// E4M3 and NVFP4 are exact in BF16, so the product is the one that FP8 and FP4 tensor cores
// compute. A warp holds the same 16 columns of both products, and so gates them in registers.
#include "device/gemv/token_tile.cuh"
#include "ops/fp8_dual_gemm/output.cuh"

namespace thor_trt::fp8_dual_gemm {
namespace {

constexpr int kColumns = TokenTile::kWarps * kStripRows, kAcross = kColumns / kChunkValues;

// Eight values of `x` in BF16, in units of `widened_unit`.
template <Format kFormat>
__device__ Words<4> load_widened(const Matrix& x, int64_t row, int column) {
  const uint8_t* source = x.data + (row * x.columns + column) * element_bits(kFormat) / 8;
  if constexpr (kFormat == Format::kNvfp4) {
    const uint32_t scales = block_scale(x, row, column) * 0x01010101u;
    return widen<kFormat, /*kCrossed=*/false>({load<uint32_t>(source)}, scales, 0);
  } else {
    const auto bytes = load<Words<2>>(source);
    return e4m3_to_bf16(bytes[0], bytes[1]);
  }
}

template <Format kFormat>
__global__ __launch_bounds__(TokenTile::kThreads, 2) void dual_gemm_portable_kernel(
    const __grid_constant__ DualGemm args, const TileOrder order) {
  const TileOrder::Corner corner = order[blockIdx.x];
  const int last_row = args.x.rows - 1, first = strip_start(threadIdx.x / kWarp);
  const Strip strips[] = {{args.gate.weight, corner.column + first},
                          {args.up.weight, corner.column + first}};
  TokenTile product;
  product.multiply<kFormat, TokenTile::kTiles>(
      strips, args.x.columns, [&](void* target, int token, int column, bool valid) {
        const int64_t row = min(corner.row + token, last_row);
        store(target, valid ? load_widened<kFormat>(args.x, row, column) : Words<4>{});
      });

  const int columns[] = {first + strip_row(row_of_sum(0)), first + strip_row(row_of_sum(2))};
  const RowScale gates[] = {{args.gate, corner.column + columns[0]},
                            {args.gate, corner.column + columns[1]}};
  const RowScale ups[] = {{args.up, corner.column + columns[0]},
                          {args.up, corner.column + columns[1]}};
  __syncthreads();
  product.for_each_sum([&](int token, int half, float gate, float up) {
    const float scale = args.row_scales[min(corner.row + token, last_row)] * widened_unit(kFormat);
    product.result<float>(token, columns[half]) =
        activate(args.activation, gates[half](gate * scale)) * ups[half](up * scale);
  });
  __syncthreads();
  const int chunk = threadIdx.x % kAcross;
  const float factor = output_factor(args);
  for (int token = threadIdx.x / kAcross; token < TokenTile::kTokens;
       token += TokenTile::kThreads / kAcross) {
    store_output(args, corner.row + token, corner.column + chunk * kChunkValues,
                 product.result<Floats<kChunkValues>>(token, chunk), factor);
  }
}

}  // namespace

void dual_gemm_portable(const DualGemm& args, const Gpu&, Stream stream) {
  const TileOrder order = tile_order(args, TokenTile::kTokens, kColumns);
  const auto kernel = args.x.format == Format::kNvfp4 ? dual_gemm_portable_kernel<Format::kNvfp4>
                                                      : dual_gemm_portable_kernel<Format::kE4m3>;
  launch_kernel(kernel, order.count(), TokenTile::kThreads, TokenTile::kSharedBytes, stream, args,
                order);
}

}  // namespace thor_trt::fp8_dual_gemm
