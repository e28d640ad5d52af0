// out = quantise(layer_norm(x) * gain + shift), with one scale per row.
//
// A block streams the rows of one modulation group. Each thread keeps its columns' gain and shift in
// registers and holds whole NVFP4 blocks, so x is read once and nothing else is read per row.
#include <algorithm>

#include "device/quantise.h"
#include "device/rows.cuh"

namespace thor_trt {
namespace {

#ifndef QUANT_COLUMNS
#define QUANT_COLUMNS 32
#endif
constexpr int kColumns = QUANT_COLUMNS;  // Per thread.
constexpr int kBlocks = kColumns / kNvfp4Block;
constexpr float kSmallestBound = 0x1p-60f;
// Past this ratio of squared mean to variance, E[x^2] - mean^2 loses too many bits.
constexpr float kMostCancellation = 4;

using Ring = WarpRing<kColumns * 2 / kChunkBytes>;
using Block = Floats<kNvfp4Block>;

template <Format kFormat>
__device__ float scale_for(float bound) {
  constexpr float kLargest = kFormat == Format::kNvfp4 ? kE4m3Max * kE2m1Max : kE4m3Max;
  return max_or_nan(bound, kSmallestBound) * (1 / kLargest);
}

class Normaliser {
 public:
  __device__ Normaliser(const LayerNorm& norm, int column, int columns)
      : epsilon_(norm.epsilon), per_column_(1.0f / columns), valid_(columns - column) {
#pragma unroll
    for (int first = 0; first < kColumns; first += kNvfp4Block) {
      Block gain{}, shift{};
      const bool valid = first < valid_, affine = norm.kind == LayerNorm::Kind::kAffine;
      if (valid && affine) {
        gain = load<Block>(norm.weight + column + first);
        shift = load<Block>(norm.bias + column + first);
      } else if (valid && norm.kind == LayerNorm::Kind::kModulated) {
        gain = load_modulation<kNvfp4Block>(norm.scale, blockIdx.y, column + first);
        shift = load_modulation<kNvfp4Block>(norm.shift, blockIdx.y, column + first);
      }
#pragma unroll
      for (int i = 0; i < kNvfp4Block; ++i) {
        gain_[first + i] = gain[i] + (valid && !affine);
        shift_[first + i] = shift[i];
      }
    }
  }

  __device__ void operator()(Floats<kColumns>& x, BlockReducer& reducer) const {
    float2 moments = mean_and_variance(x, reducer);
    if (moments.x * moments.x > kMostCancellation * moments.y) {
#pragma unroll
      for (int i = 0; i < kColumns; ++i) {
        x[i] -= i / kNvfp4Block * kNvfp4Block < valid_ ? moments.x : 0;
      }
      moments = mean_and_variance(x, reducer);
    }
    const float factor = rsqrtf(fmaxf(moments.y, 0) + epsilon_), offset = -moments.x * factor;
#pragma unroll
    for (int i = 0; i < kColumns; ++i) x[i] = fmaf(fmaf(x[i], factor, offset), gain_[i], shift_[i]);
  }

 private:
  __device__ float2 mean_and_variance(const Floats<kColumns>& x, BlockReducer& reducer) const {
    float even = x[0], odd = x[1];
#pragma unroll
    for (int i = 2; i < kColumns; i += 2) even += x[i], odd += x[i + 1];
    const float2 sums = reducer.sums(even + odd, sum_of_squares(x));
    const float mean = sums.x * per_column_;
    return {mean, fmaf(-mean, mean, sums.y * per_column_)};
  }

  float gain_[kColumns], shift_[kColumns];  // Zero past the row's end.
  float epsilon_, per_column_;
  int valid_;
};

template <Format kFormat>
__device__ void write_row(const QuantiseRows& args, int row, int column, const Floats<kColumns>& x,
                          BlockReducer& reducer) {
  constexpr int kBits = element_bits(kFormat);
  const Matrix& out = args.out;
  float largest[kBlocks], factor = 1;
  if constexpr (kFormat != Format::kBf16) {
    float bound = 0;
#pragma unroll
    for (int i = 0; i < kBlocks; ++i) {
      largest[i] = largest_magnitude<kNvfp4Block>(&x[i * kNvfp4Block]);
      bound = max_or_nan(bound, largest[i]);
    }
    const float scale = scale_for<kFormat>(reducer.max(bound));
    if (threadIdx.x == 0) args.row_scales[row] = scale;
    factor = __frcp_rn(scale);
  }

  uint8_t* target = out.data + int64_t{row} * (out.columns * kBits / 8) + column * kBits / 8;
#pragma unroll
  for (int i = 0; i < kBlocks; ++i) {
    const int first = i * kNvfp4Block;
    if (column + first >= out.columns) break;
    if constexpr (kFormat == Format::kBf16) {
      store(target + first * 2, pack_bf16<kNvfp4Block>(&x[first]));
    } else if constexpr (kFormat == Format::kE4m3) {
      store(target + first, pack_e4m3<kNvfp4Block>(&x[first], factor));
    } else {
      const Nvfp4Block block(largest[i], factor);
      store(target + first / 2, block.pack<kNvfp4Block>(&x[first]));
      (&block_scale(out, row, column))[i] = block.scale();
    }
  }
}

template <Format kFormat, bool kNorm>
__global__ __maxnreg__(kNorm ? 4 * kColumns + (kColumns == 16 ? 32 : 0) : 64)
void quantise_rows_kernel(const QuantiseRows args, int rows_per_group) {
  extern __shared__ __align__(kChunkBytes) uint8_t memory[];
  __shared__ BlockReducer::Storage partials;
  BlockReducer reducer(partials);
  const Ring ring(memory);
  const int column = threadIdx.x * kColumns, row_bytes = args.out.columns * 2;
  const int warp_offset = threadIdx.x / kWarp * Ring::kStageBytes;
  const Normaliser normalise(args.norm, column, kNorm ? args.out.columns : 0);

  // Neighbouring blocks take neighbouring rows, whose scale bytes then meet in L2.
  const auto row_at = [&](int i) -> int { return blockIdx.y * rows_per_group + blockIdx.x + i * gridDim.x; };
  const auto fill = [&](int i, int stage) {
    ring.fill(stage, args.x + warp_offset + int64_t{row_at(i)} * row_bytes, row_bytes - warp_offset);
  };
  const int count = (rows_per_group - blockIdx.x + gridDim.x - 1) / gridDim.x;
  stream_rows(count, fill, [&](int i, int stage) {
    auto x = unpack_bf16(ring.read<Words<kColumns / 2>>(stage, threadIdx.x % kWarp));
    if constexpr (kNorm) normalise(x, reducer);
    if (kNorm && kFormat != Format::kBf16 && args.hidden_scales) {
      const float squares = reducer.sums(sum_of_squares(x), 0).x;
      if (threadIdx.x == 0) {
        const float bound = __fmul_rn(sqrtf(squares), args.hidden_bound[0]) + args.hidden_bound[1];
        args.hidden_scales[row_at(i)] = scale_for<kFormat>(bound);
      }
    }
    write_row<kFormat>(args, row_at(i), column, x, reducer);
  });
}

auto choose_kernel(Format format, bool norm) {
  if (format == Format::kBf16) return quantise_rows_kernel<Format::kBf16, true>;
  if (format == Format::kE4m3) {
    return norm ? quantise_rows_kernel<Format::kE4m3, true>
                : quantise_rows_kernel<Format::kE4m3, false>;
  }
  return norm ? quantise_rows_kernel<Format::kNvfp4, true>
              : quantise_rows_kernel<Format::kNvfp4, false>;
}

}  // namespace

void quantise_rows(const QuantiseRows& args, const Gpu& gpu, Stream stream) {
  const auto kernel = choose_kernel(args.out.format, args.norm.kind != LayerNorm::Kind::kNone);
  const int threads = round_up(ceil_div(args.out.columns, kColumns), kWarp);
  const int shared_bytes = threads * Ring::kBytesPerThread;
  const bool grouped = args.norm.kind == LayerNorm::Kind::kModulated;
  const int rows_per_group = grouped ? args.norm.scale.rows_per_group : args.out.rows;
  const int groups = args.out.rows / rows_per_group;
  const int share = resident_blocks(kernel, threads, shared_bytes, gpu) / groups;
  launch_kernel(kernel, dim3(std::clamp(share, 1, rows_per_group), groups), threads, shared_bytes,
                stream, args, rows_per_group);
}

}  // namespace thor_trt
